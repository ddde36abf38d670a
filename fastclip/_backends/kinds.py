"""The mix of dtypes in a list, which is all that Triton compiles a kernel for."""

from functools import cache
from typing import NamedTuple

MASTER = 16
SGD, ADAM = 1 << 32, 1 << 33


class Kinds(NamedTuple):
    codes: tuple[int, ...]
    """4 * a source's dtype + its destination's or weight's, plus `MASTER` with a master weight."""
    sources: tuple[int, ...]
    steps: bool
    """Whether it is an optimizer's list."""
    adam: bool

    @staticmethod
    @cache
    def of(bits: int) -> "Kinds":
        """From `TensorList.kinds`: a bit for each code, and `SGD` or `ADAM`."""
        codes = tuple(code for code in range(2 * MASTER) if bits >> code & 1)
        sources = tuple(sorted({code // 4 % 4 for code in codes}))
        return Kinds(codes, sources, bits >= SGD, bits >= ADAM)


# In place, and copies between float32 and 16 bits.
EVERY_CLIP = Kinds.of(sum(1 << code for code in (0, 5, 10, 15, 2, 6, 8, 9)))
_PLAIN_STEPS = sum(1 << code for code in (0, 5, 10, 15))
_MASTER_STEPS = sum(1 << code for code in (10, 15, *(MASTER + each for each in (0, 5, 8, 9))))


def all_like(bits: int) -> Kinds:
    """Every kind that one list could have together with these."""
    if bits < SGD:
        return EVERY_CLIP
    has_masters = bits % SGD >> MASTER
    return Kinds.of(bits & (SGD | ADAM) | (_MASTER_STEPS if has_masters else _PLAIN_STEPS))
