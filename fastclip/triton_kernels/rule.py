"""How norms become a clip: csrc/rule.h in Triton. Every scalar here is held in float64."""

import triton
import triton.language as tl

from fastclip.triton_kernels.elements import INF


@triton.jit
def scalar(number: tl.tensor, pointer: tl.tensor | None) -> tl.tensor:
    """A value that the host either knows, or leaves on the device."""
    if pointer is None:
        return tl.full((), number, tl.float64)
    else:
        return tl.load(pointer).to(tl.float64)


@triton.jit
def inverse_scale(number: tl.tensor, pointer: tl.tensor | None) -> tl.tensor:
    """GradScaler's own reciprocal: taken in float64, kept in float32."""
    return (1.0 / scalar(number, pointer)).to(tl.float32)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INF


@triton.jit
def clip_factor(max_norm: tl.tensor, total_norm: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """torch's operations in torch's order and in ``TYPE``, so that the bits agree."""
    padded = total_norm.to(TYPE) + tl.full((), 1e-6, TYPE)
    # Triton's float32 division is approximate. Rounding the float64 quotient gives the IEEE one.
    factor = (1.0 / padded.to(tl.float64)).to(TYPE) * max_norm.to(TYPE)
    return tl.where((factor > 1.0) | (max_norm == INF), 1.0, factor).to(tl.float64)


@triton.jit
def guarded(
    total_norm: tl.tensor, limit: tl.tensor, factor: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A non-finite norm leaves the gradients unscaled and no more."""
    finite = is_finite(total_norm)
    return tl.where(finite, limit, INF), tl.where(finite, factor, 1.0)
