"""The rules of csrc/rules/ in Triton. ``RULE`` is a position in `fastclip._rules.ALL_RULES`.

A rule's ``pace`` takes the address of its own options, the rate, the weight decay and the steps
taken, and gives float64 numbers. Its ``advance`` takes the gradient, the weight, the slots, those
numbers, a bit for each slot in use and the slots' roughness, and gives the new weight and slots.
"""

import triton
import triton.language as tl

from . import adagrad, adam, rmsprop, sgd


@triton.jit
def pace(arguments: tl.tuple, RULE: tl.constexpr) -> tuple[tl.tensor, ...]:
    if RULE == 0:
        return sgd.pace(*arguments)
    elif RULE == 1:
        return adam.pace(*arguments)
    elif RULE == 2:
        return rmsprop.pace(*arguments)
    else:
        return adagrad.pace(*arguments)


@triton.jit
def advance(arguments: tl.tuple, RULE: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    if RULE == 0:
        return sgd.advance(*arguments)
    elif RULE == 1:
        return adam.advance(*arguments)
    elif RULE == 2:
        return rmsprop.advance(*arguments)
    else:
        return adagrad.advance(*arguments)
