"""Reading and writing the four dtypes, which are named by the codes of csrc/entry.h.

bfloat16 is handled as integers, so that the interpreter runs the very code that a GPU does: its
own conversion truncates.
"""

import triton
import triton.language as tl

FLOAT16 = tl.constexpr(0)
BFLOAT16 = tl.constexpr(1)
FLOAT32 = tl.constexpr(2)
FLOAT64 = tl.constexpr(3)
BYTE = tl.constexpr(4)

INF = tl.constexpr(float("inf"))


@triton.constexpr_function
def item_size(dtype: int) -> int:
    return (2, 2, 4, 8, 1)[dtype]


@triton.constexpr_function
def stored_type(dtype: int) -> tl.dtype:
    return (tl.float16, tl.uint16, tl.float32, tl.float64, tl.uint8)[dtype]


@triton.constexpr_function
def working_type(dtype: int) -> tl.dtype:
    return (tl.float32, tl.float32, tl.float32, tl.float64)[dtype]


@triton.jit
def widen(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == BFLOAT16:
        return (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return stored.to(working_type(DTYPE))


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest, ties to even. float64 reaches 16 bits through float32, as in torch."""
    working = x.to(working_type(DTYPE))
    if DTYPE == BFLOAT16:
        bits = working.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(working == working, nearest, 0x7FC0).to(tl.uint16)
    else:
        return working.to(stored_type(DTYPE))


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return widen(narrow(x, DTYPE), DTYPE)


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(stored_type(DTYPE)))
