"""Adam and AdamW."""

import triton
import triton.language as tl

from ..header import number
from .arithmetic import decayed, divide, larger, sqrt


@triton.jit
def biases(beta1: tl.tensor, beta2: tl.tensor, steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """``1 - beta**steps``, by squaring."""
    bits = tl.minimum(tl.maximum(steps, 0.0), 1e18).to(tl.int64)
    power1 = tl.full((), 1.0, tl.float64)
    power2 = power1
    while bits != 0:
        odd = bits & 1 != 0
        power1, power2 = (
            tl.where(odd, power1 * beta1, power1),
            tl.where(odd, power2 * beta2, power2),
        )
        beta1, beta2, bits = beta1 * beta1, beta2 * beta2, bits >> 1
    return 1.0 - power1, 1.0 - power2


@triton.jit
def pace(own: tl.tensor, lr: tl.tensor, decay: tl.tensor, steps: tl.tensor) -> tl.tuple:
    beta1, beta2, eps, decoupled = number(own), number(own + 1), number(own + 2), number(own + 4)
    bias1, bias2 = biases(beta1, beta2, steps + 1.0)
    shrink = tl.where(decoupled != 0, 1.0 - lr * decay, 1.0)
    return (
        tl.where(decoupled != 0, 0.0, decay), shrink, beta1, 1.0 - beta1, beta2, 1.0 - beta2,
        lr / bias1, 1.0 / tl.sqrt(bias2), eps,
    )  # fmt: skip


@triton.jit
def advance(
    grad: tl.tensor,
    weight: tl.tensor,
    slots: tl.tuple,
    numbers: tl.tuple,
    used: tl.tensor,
    roughness: tl.tensor,
) -> tuple[tl.tensor, tl.tuple]:
    decay, shrink, keep1, take1, keep2, take2, rate, inv_root_bias, eps = numbers
    grad = decayed(grad, weight, decay)
    mean = slots[0] * keep1 + grad * take1
    square = slots[1] * keep2 + grad * take2 * grad
    largest = larger(slots[2], square)
    direction = divide(mean, sqrt(largest) * inv_root_bias + eps)
    return weight * shrink - direction * rate, (mean, square, largest)
