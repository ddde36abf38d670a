"""SGD, with or without momentum."""

import triton
import triton.language as tl

from ..header import number
from .arithmetic import decayed


@triton.jit
def pace(own: tl.tensor, lr: tl.tensor, decay: tl.tensor, steps: tl.tensor) -> tl.tuple:
    take = tl.where(steps == 0, 1.0, 1.0 - number(own + 1))  # The first gradient is not dampened.
    return decay, number(own), take, number(own + 2), lr


@triton.jit
def advance(
    grad: tl.tensor,
    weight: tl.tensor,
    slots: tl.tuple,
    numbers: tl.tuple,
    used: tl.tensor,
    roughness: tl.tensor,
) -> tuple[tl.tensor, tl.tuple]:
    decay, keep, take, looks_ahead, rate = numbers
    grad = decayed(grad, weight, decay)
    buffer = slots[0] * keep + grad * take
    direction = tl.where(looks_ahead != 0, grad + buffer * keep, buffer)
    return weight - tl.where(used != 0, direction, grad) * rate, (buffer,)
