"""The rule and the mix of dtypes and forms in a list: all that Triton compiles a kernel for."""

from functools import cache
from typing import NamedTuple

# What each form of csrc/storage.h adds to a code.
MASTER, REMAINDER, CODED = 16, 32, 48


class Kinds(NamedTuple):
    codes: tuple[int, ...]
    """4 * a source's dtype + its destination's or weight's, plus the weight's form."""
    sources: tuple[int, ...]
    rule: int | None
    """Its position in `fastclip._rules.ALL_RULES`, if it is an optimizer's list."""

    @staticmethod
    @cache
    def of(bits: int, rule: int | None = None) -> "Kinds":
        """From `TensorList.kinds`, which has a bit for each code."""
        codes = tuple(code for code in range(64) if bits >> code & 1)
        return Kinds(codes, tuple(sorted({code // 4 % 4 for code in codes})), rule)


def _bits(form: int, *codes: int) -> int:
    return sum(1 << form + code for code in codes)


# In place, and copies between float32 and 16 bits.
EVERY_CLIP = Kinds.of(_bits(0, 0, 5, 10, 15, 2, 6, 8, 9))
_WIDE, _HALVES = _bits(0, 10, 15), (0, 5, 8, 9)
# What one storage makes of all dtypes: as torch, with master weights, by default, and in 8 bits.
STORAGES = (
    _WIDE | _bits(0, 0, 5),
    _WIDE | _bits(MASTER, *_HALVES),
    _WIDE | _bits(REMAINDER, *_HALVES),
    _WIDE | _bits(REMAINDER, *_HALVES) | _bits(CODED, 10, *_HALVES),
)


def all_like(bits: int, rule: int | None) -> Kinds:
    """Every kind that one list could have together with these."""
    if rule is None:
        return EVERY_CLIP
    return Kinds.of(next(each for each in STORAGES if each & bits == bits), rule)
