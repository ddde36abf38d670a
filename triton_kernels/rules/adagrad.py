"""Adagrad."""

import triton
import triton.language as tl

from ..header import number
from .arithmetic import decayed, divide, sqrt


@triton.jit
def pace(own: tl.tensor, lr: tl.tensor, decay: tl.tensor, steps: tl.tensor) -> tl.tuple:
    return decay, number(own + 1), lr / (1.0 + steps * number(own))


@triton.jit
def advance(
    grad: tl.tensor,
    weight: tl.tensor,
    slots: tl.tuple,
    numbers: tl.tuple,
    used: tl.tensor,
    roughness: tl.tensor,
) -> tuple[tl.tensor, tl.tuple]:
    decay, eps, rate = numbers
    grad = decayed(grad, weight, decay)
    total = slots[0] + grad * grad
    return weight - divide(grad, sqrt(total) + eps) * rate, (total,)
