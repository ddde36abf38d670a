"""How norms become a clip and a skip: csrc/verdict.h in Triton.

Every scalar here is held in float64. Rounding a float64 sum, product or quotient of float32 numbers
gives the IEEE float32 one, which Triton's own division does not.
"""

import triton
import triton.language as tl

from .elements import INF
from .header import SCALE, scalar

UNSQUARABLE = tl.constexpr(2.0**64)


@triton.jit
def kept(x: tl.tensor, wide: tl.tensor) -> tl.tensor:
    """Rounds to float32 unless ``wide``."""
    return tl.where(wide, x, x.to(tl.float32).to(tl.float64))


@triton.jit
def inverse_scale(table: tl.tensor) -> tl.tensor:
    """GradScaler's own reciprocal: taken in float64, kept in float32."""
    return (1.0 / scalar(table + SCALE)).to(tl.float32)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INF


@triton.jit
def clip_factor(max_norm: tl.tensor, total_norm: tl.tensor, wide: tl.tensor) -> tl.tensor:
    """torch's operations in torch's order, so that the bits agree."""
    padded = kept(total_norm + kept(tl.full((), 1e-6, tl.float64), wide), wide)
    factor = kept(kept(1.0 / padded, wide) * max_norm, wide)
    return tl.where((factor > 1.0) | (max_norm == INF), 1.0, factor)


@triton.jit
def clamped(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    low = limit * -1.0  # Triton negates by subtracting, which loses the sign of a zero.
    return tl.where(x > limit, limit, tl.where(x < low, low, x))
