"""The head of the table: what one call asks for. Each name is the index of a 64-bit word.

Kernels take the table as their one argument, so no option and no value is compiled into them.
"""

import triton
import triton.language as tl

from .elements import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    pointer,
    widen,
)

# `Launcher` writes these. An address is 0 if there is nothing to put there.
WORKSPACE = tl.constexpr(0)  # The word at which the scratch memory starts, after the table.
PARTIALS = tl.constexpr(1)  # How many partial sums it has; 0 if nothing is measured.
WIDE = tl.constexpr(2)  # Whether the norm and the factor are float64, or else float32.
JUDGED = tl.constexpr(3)  # Whether `judge_kernel` has published the results.
NORMS = tl.constexpr(4)  # The address of what `Batch.reduce` or `Batch.stats` returns.
NORM = tl.constexpr(5)  # The address of what `Batch.clip` returns, and then its dtype.
REPORT = tl.constexpr(7)  # The addresses of a `Report`'s seven fields.

# `table_of` in csrc/python/tensor_list.cpp writes the rest.
ENTRIES = tl.constexpr(14)
PARAMETERS = tl.constexpr(15)  # As many as entries for an optimizer, or else none.
SHARE = tl.constexpr(16)  # Chunks a program.
ORDER = tl.constexpr(17)
CLIP_VALUE = tl.constexpr(18)
SKIPS = tl.constexpr(19)
# Two words each, for `scalar`.
SCALE = tl.constexpr(20)
FOUND_INF = tl.constexpr(22)
TOTAL_NORM = tl.constexpr(24)  # For `Batch.decide`, the address is that of its two norms.
MAX_NORM = tl.constexpr(26)
SKIP_ABOVE = tl.constexpr(28)
# Those of the last two scalars: a history's address and length, whether it is a z-score's, and
# four settings.
THRESHOLDS = tl.constexpr(30)
THRESHOLD_WORDS = tl.constexpr(7)
HEADER_WORDS = tl.constexpr(44)


@triton.jit
def workspace_of(table: tl.tensor) -> tl.tensor:
    return (table + tl.load(table + WORKSPACE)).to(tl.pointer_type(tl.float64))


@triton.jit
def number(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def scalar(words: tl.tensor) -> tl.tensor:
    """A number and 0; or a dtype and the address of a value that the host left on the device."""
    dtype, at = tl.load(words), tl.load(words + 1)
    value = dtype.to(tl.float64, bitcast=True)
    if at != 0:
        if dtype == FLOAT32:
            value = tl.load(pointer(at, FLOAT32)).to(tl.float64)
        elif dtype == FLOAT64:
            value = tl.load(pointer(at, FLOAT64))
        elif dtype == BFLOAT16:
            value = widen(tl.load(pointer(at, BFLOAT16)), BFLOAT16).to(tl.float64)
        elif dtype == FLOAT16:
            value = widen(tl.load(pointer(at, FLOAT16)), FLOAT16).to(tl.float64)
        else:
            value = tl.load(at.to(tl.pointer_type(tl.uint8))).to(tl.float64)
    return value
