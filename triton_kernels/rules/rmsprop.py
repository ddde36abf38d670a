"""RMSprop."""

import triton
import triton.language as tl

from ..header import number
from .arithmetic import decayed, divide, larger, sqrt


@triton.jit
def pace(own: tl.tensor, lr: tl.tensor, decay: tl.tensor, steps: tl.tensor) -> tl.tuple:
    alpha = number(own)
    return decay, alpha, 1.0 - alpha, number(own + 1), number(own + 2), lr


@triton.jit
def advance(
    grad: tl.tensor,
    weight: tl.tensor,
    slots: tl.tuple,
    numbers: tl.tuple,
    used: tl.tensor,
    roughness: tl.tensor,
) -> tuple[tl.tensor, tl.tuple]:
    decay, keep, take, eps, carry, rate = numbers
    grad = decayed(grad, weight, decay)
    square = slots[0] * keep + grad * take * grad
    mean = slots[2] * keep + grad * take
    spread = tl.where(used & 4 != 0, larger(square - mean * mean, square * roughness), square)
    direction = slots[1] * carry + divide(grad, sqrt(spread) + eps)
    return weight - direction * rate, (square, direction, mean)
