"""What the rules share. Triton's own division and square root are approximate in float32."""

import triton
import triton.language as tl


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y if x.dtype == tl.float64 else tl.div_rn(x, y)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN if either is."""
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def decayed(grad: tl.tensor, weight: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return tl.where(decay != 0, grad + weight * decay, grad)
