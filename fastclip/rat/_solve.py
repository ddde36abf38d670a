"""``solve``: its arguments, and the choice of the space and the precision to solve in."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch import Tensor

from fastclip._backends.batch import widest
from fastclip._backends.memory import densified
from fastclip._torch import in_compiled_code
from fastclip.per_sample._jacobian import Jacobian, check_vector, matrix_of
from fastclip.per_sample._matrix import precision
from fastclip.per_sample._matrix.blocks import Stored
from fastclip.per_sample._matrix.matrix import Matrix
from fastclip.per_sample._matrix.precision import without_autocast
from fastclip.rat import _late
from fastclip.rat._parameter_space import ParameterSpace
from fastclip.rat._sample_space import SampleSpace
from fastclip.rat._system import Solution, System, negative_ratio

# Forming an element of H and passing over it take as long as this many multiply-adds.
_PER_ELEMENT = 130
# Up to so many multiply-adds, float64 costs the CPU less than an estimate of float32's error.
_SMALL = 2**21
# The estimated error up to which a step straight from float64 is taken to keep the promise.
_TRUSTED = 1e-5


def solve(
    jac: Jacobian | Tensor | Mapping[str, Tensor],
    advantages: Tensor,
    *,
    ratio: Tensor | None = None,
    damping: float = 0.1,
    previous: Tensor | None = None,
    center: bool = False,
) -> Tensor:
    """Solve ``(H H^T diag(ratio) / N + damping I) x = advantages - H previous``.

    The RAT step is then ``jac.backward(-ratio * x / N)``. It is within 1e-4 of float64 algebra on
    the same per-sample gradients: the solver estimates its own rounding error, and refines the
    solution or starts over in float64 when float32 is not enough. If even float64 cannot hold
    the step that closely, a ``RuntimeWarning`` says so.

    On an accelerator, every system goes straight to float64, and nothing waits for the device.
    There a warning or an error about the data comes from a later call.

    Args:
        jac: H, from :func:`fastclip.per_sample.jacobian`, or as a dense (N, P) tensor, or as the
            dict that ``vmap(grad(...))`` returns.
        advantages: One for each row of H, flat or in the shape of ``jac.output``. A further
            dimension holds several right-hand sides.
        ratio: Importance ratios, none negative, for each sample or for each row. A zero masks a
            sample, which N still counts. Default: ones.
        damping: A positive number.
        previous: (P,), used with the sign given. Default: zeros. :class:`fastclip.optim.RAT` keeps
            it for you.
        center: Whether to subtract their ``ratio``-weighted mean over the samples from the rows of
            H and from the advantages, as minSR does. Each of a sample's outputs has its own mean.

    Returns:
        x, shaped like ``advantages``, in float64 where the device has it. Keep it so: the step can
        cancel too heavily for float32 weights. All of x is NaN if any input is not finite, and,
        with a warning, if the damping is too small even for float64.

    Raises:
        ValueError: For a wrong shape, a negative ratio or ``damping <= 0``.

    Example:
        >>> x = solve(jac, advantages, ratio=ratio)
        >>> optimizer.zero_grad()
        >>> jac.backward(-ratio * x / len(x))
    """
    if in_compiled_code():
        options = {"ratio": ratio, "damping": damping, "previous": previous, "center": center}
        return cast(Tensor, torch.compiler.disable(solve)(jac, advantages, **options))
    matrix = matrix_of(jac) if isinstance(jac, Jacobian) else _from_dense(jac)
    output = jac.output.shape if isinstance(jac, Jacobian) else torch.Size([matrix.rows])
    columns = _as_columns(advantages, output)
    if ratio is not None:
        ratio = by_row(ratio, output)
    if previous is not None:
        check_vector("previous", previous, matrix.size, "trainable parameter element")
    damping = float(damping)
    if damping <= 0:
        raise ValueError(f"damping must be positive, but is {damping}; 0.1 is the usual value")
    if columns.numel() == 0:
        return torch.zeros(advantages.shape, dtype=widest(matrix.device), device=matrix.device)
    _tell_of_earlier_solves(matrix.device)
    with without_autocast(matrix.device):
        x, trouble = _solve(System(matrix, columns, ratio, damping, previous, center=center))
    if trouble is not None:
        message = f"with damping={damping}, {trouble}; raise the damping"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return x.reshape(advantages.shape)


def _from_dense(gradients: Tensor | Mapping[str, Tensor]) -> Matrix:
    """View an (N, P) tensor, or the dict that ``vmap(grad(...))`` returns, as a ``Matrix``."""
    if isinstance(gradients, Tensor):
        if gradients.dim() != 2:
            raise ValueError(f"jac must have shape (N, P), but has shape {tuple(gradients.shape)}")
        gradients = {"jac": gradients}
    if not isinstance(gradients, Mapping) or not all(
        isinstance(value, Tensor) for value in gradients.values()
    ):
        raise TypeError(
            "jac must come from per_sample.jacobian, or be a real (N, P) tensor or a dict of "
            f"per-sample gradients, not this {type(gradients).__name__}"
        )
    tensors = list(gradients.values())
    if any(tensor.is_complex() for tensor in tensors):
        raise TypeError(
            "a dense jac must be real. For real parameters, stack the real and imaginary parts as "
            "rows, torch.cat([h.real, h.imag]), and do the same with the advantages. For complex "
            "parameters, use per_sample.jacobian"
        )
    counts = {len(tensor) if tensor.dim() else -1 for tensor in tensors}
    if len(counts) != 1 or -1 in counts:
        raise ValueError(
            "jac must hold the same number of samples along dimension 0 of each "
            f"tensor, but has shapes {[tuple(tensor.shape) for tensor in tensors]}"
        )
    samples, device = counts.pop(), tensors[0].device
    dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
    flat = [densified(t.detach()).reshape(samples, t.shape[1:].numel()).to(device) for t in tensors]
    blocks = [Stored(values, "stored") for values in flat]
    sizes = [values.shape[1] for values in flat]
    return Matrix(samples, samples, list(gradients), sizes, blocks, dtype, device)


def _as_columns(advantages: Tensor, output: torch.Size) -> Tensor:
    """``advantages`` as (rows, right-hand sides)."""
    if not isinstance(advantages, Tensor) or advantages.is_complex():
        kind = advantages.dtype if isinstance(advantages, Tensor) else type(advantages).__name__
        raise TypeError(f"advantages must be a real tensor, not {kind}")
    rows, shape = output.numel(), advantages.shape
    if shape in (output, (rows,)):
        return advantages.reshape(rows, 1)
    if shape[:-1] in (output, (rows,)):
        return advantages.reshape(rows, shape[-1])
    also = f" or {tuple(output)}" if len(output) > 1 else ""
    raise ValueError(
        f"advantages must have shape ({rows},){also}, one element for each row of jac, or a "
        f"further dimension for several right-hand sides, but has shape {tuple(shape)}"
    )


def by_row(ratio: Tensor, output: torch.Size) -> Tensor:
    """``ratio`` with an element for each row, from one for each row or for each sample."""
    if len(output) > 1 and isinstance(ratio, Tensor):
        if ratio.shape in (output[:1], (output[0], 1)):
            ratio = ratio.reshape(output[0], 1).expand(output)
        if ratio.shape == output:
            ratio = ratio.flatten()
    meaning = "sample" if len(output) == 1 else f"row (or ({output[0]},), for each sample)"
    check_vector("ratio", ratio, output.numel(), meaning)
    return ratio


def _costs(matrix: Matrix) -> tuple[float, float]:
    """The multiply-adds of forming and factorising the system over rows, and that over columns."""
    rows, size = matrix.rows, matrix.size
    held = sum(tensor.numel() for block in matrix.blocks if block for tensor in block.tensors())
    by_rows = rows**2 * (min(held / rows, size) / 2 + rows / 6)
    by_parameters = size * (rows * (size / 2 + _PER_ELEMENT) + size**2 / 6)
    return by_rows, by_parameters if rows > size else math.inf


def _attempts(system: System, by_rows: float, by_parameters: float) -> Iterator[Solution | None]:
    """Solutions, from the cheapest to the most robust. None is one that was not accurate."""
    matrix = system.matrix
    if by_rows <= min(by_parameters, _SMALL) and system.wide == torch.float64:
        yield SampleSpace(system).solve_if_easy()
    for dtype in dict.fromkeys((matrix.working(), system.wide)):
        if by_parameters * system.wide.itemsize < by_rows * dtype.itemsize:
            break
        yield SampleSpace(system).solve(dtype)
    if matrix.rows > matrix.size:
        yield ParameterSpace(system).solve()


def _solve_without_waiting(system: System, *, over_rows: bool) -> Tensor:
    """The one route on a device, so that a warm-up prepares all that a captured graph needs."""
    if over_rows:
        x, error = SampleSpace(system).solve_directly()
        doubt = error - _TRUSTED
    else:
        x, doubt = ParameterSpace(system).solve_directly()
    # Input that is not finite is no error: it gives NaN, as it does on the CPU.
    _late.note(torch.stack([doubt, -system.ratio.min()]).nan_to_num_(0, 0) > 0)
    return x


def _solve(system: System) -> tuple[Tensor, str | None]:
    """x, and what is wrong with it."""
    by_rows, by_parameters = _costs(system.matrix)
    if system.wide == torch.float64 and not precision.may_look(system.ratio):
        return _solve_without_waiting(system, over_rows=by_rows <= by_parameters), None
    for solution in _attempts(system, by_rows, by_parameters):
        if solution is not None:
            cancelled = (
                f"the step cancels so heavily that {system.wide} may not hold it within 1e-4"
            )
            return solution.x, cancelled if solution.inexact else None
        if not system.is_finite():
            return torch.full_like(system.advantages, torch.nan), None
    lost = (
        "the damping is lost in rounding beside gradients as large as these, so solve returns NaN"
    )
    return torch.full_like(system.advantages, torch.nan), lost


def _tell_of_earlier_solves(device: torch.device) -> None:
    inexact, negative = _late.news(device) or (False, False)
    if inexact:
        message = (
            f"in an earlier solve on {device}, the gradients were so large beside the damping that "
            "the step was NaN, or may not have been within 1e-4; raise the damping"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    if negative:
        raise negative_ratio(f"was in an earlier solve on {device}, which returned NaN")
