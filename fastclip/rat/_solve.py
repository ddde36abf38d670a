"""``solve``: the RAT system in the cheapest precision that can be shown to be enough.

With s = sqrt(ratio / N) and y = s x the system is symmetric and positive definite:

    (diag(s) H H^T diag(s) + damping I) y = s b,    b = advantages - H previous,

and the step H^T (ratio x) / N is H^T (s y).
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fastclip._backends.batch import widest
from fastclip.per_sample._eager import in_compiled_code
from fastclip.per_sample._gram import Gram
from fastclip.per_sample._jacobian import Jacobian, check_vector, from_dense, matrix_of
from fastclip.per_sample._matrix import Matrix
from fastclip.per_sample._precision import plain_algebra
from fastclip.rat._cholesky import Solver, factorise

_PROMISED = 1e-4
# The estimated relative error of the step below which a solution is returned as it is. On policies
# from well-conditioned to singular, the true error was 0.02 to 1.5 times the estimate.
_TRUSTED = 4e-5
# Above this estimate, refinement would converge more slowly than float64 starts over.
_REFINABLE = 3e-2
# A correction this small leaves far less behind: each round gains at least a digit.
_CONVERGED = 1e-4
_ROUNDS = 4
_PROBES = 3
# Below this s, y / s may have underflowed, so x comes from the sample's own equation.
_MASKED = 1e-12


def solve(
    jac: Jacobian | Tensor | Mapping[str, Tensor],
    advantages: Tensor,
    *,
    ratio: Tensor | None = None,
    damping: float = 0.1,
    previous: Tensor | None = None,
) -> Tensor:
    """Solve ``(H H^T diag(ratio) / N + damping I) x = advantages - H previous``.

    The RAT step is then ``jac.backward(-ratio * x / N)``. It is within 1e-4 of float64 algebra on
    the same per-sample gradients: the solver estimates its own rounding error, and refines the
    solution or starts over in float64 when float32 is not enough. If even float64 cannot hold
    the step that closely, a ``RuntimeWarning`` says so.

    Args:
        jac: H, from :func:`fastclip.per_sample.jacobian`, or as a dense (N, P) tensor, or as the
            dict that ``vmap(grad(...))`` returns.
        advantages: (N,), or (N, K) for several right-hand sides.
        ratio: (N,) importance ratios, none negative. A zero masks a sample, which N still counts.
            Default: ones.
        damping: A positive number.
        previous: (P,), the Kaczmarz term, used with the sign given. Default: zeros.

    Returns:
        x, shaped like ``advantages``, in float64 where the device has it. Keep it so: the step can
        cancel too heavily for float32 weights. All of x is NaN if any input is not finite, and,
        with a warning, if the damping is too small even for float64.

    Raises:
        ValueError: For a wrong shape, a negative ratio or ``damping <= 0``.

    Example:
        >>> previous = fastclip.flat_grads(policy.parameters())
        >>> x = solve(jac, advantages, ratio=ratio, previous=previous)
        >>> optimizer.zero_grad()
        >>> jac.backward(-ratio * x / len(x))
    """
    if in_compiled_code():
        eager = torch.compiler.disable(solve)
        return cast(Tensor, eager(jac, advantages, ratio=ratio, damping=damping, previous=previous))
    matrix = matrix_of(jac) if isinstance(jac, Jacobian) else from_dense(jac)
    samples, size = matrix.samples, matrix.size
    if not isinstance(advantages, Tensor) or advantages.is_complex():
        kind = advantages.dtype if isinstance(advantages, Tensor) else type(advantages).__name__
        raise TypeError(f"advantages must be a real tensor, not {kind}")
    if advantages.dim() not in (1, 2) or len(advantages) != samples:
        raise ValueError(
            f"advantages must have shape ({samples},) or ({samples}, K), one row for each sample, "
            f"but has shape {tuple(advantages.shape)}"
        )
    if ratio is not None:
        check_vector("ratio", ratio, samples, "sample")
    if previous is not None:
        check_vector("previous", previous, size, "trainable parameter element")
    damping = float(damping)
    if damping <= 0:
        raise ValueError(f"damping must be positive, but is {damping}; 0.1 is the usual value")
    with plain_algebra(matrix.device):
        system = _System(matrix, advantages, ratio, damping, previous)
        # Float64 costs twice as much, and N P^2 overtakes N^3 / 3 soon after this point.
        x = system.in_parameter_space() if 2 * size <= samples else system.in_sample_space()
        if x is None:
            if system.is_finite():
                warnings.warn(
                    f"damping={damping} is lost in rounding beside gradients as large as these, "
                    "so solve returns NaN; raise the damping",
                    RuntimeWarning,
                    stacklevel=2,
                )
            x = torch.full_like(system.advantages, torch.nan)
        elif system.inexact:
            warnings.warn(
                f"with damping={damping}, the step cancels so heavily that {x.dtype} may not hold "
                "it within 1e-4; raise the damping",
                RuntimeWarning,
                stacklevel=2,
            )
        return x.reshape(advantages.shape)


@functools.lru_cache(maxsize=8)
def _probes(samples: int, device: torch.device) -> Tensor:
    """Fixed Gaussian columns: the same input gives the same x, and no global generator moves."""
    index = torch.arange(1, samples * _PROBES + 1, device=device)
    mixed = index * 2654435761 % 2147483647  # a hash, since a copy from the host would sync
    for _ in range(2):
        mixed = (mixed * mixed + index) % 2147483647
    uniform = (mixed % 2**20 + 0.5).to(widest(device)) / 2**20
    return (torch.erfinv(2 * uniform - 1) * math.sqrt(2)).view(samples, _PROBES)


def _norms(vectors: Iterable[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(vector) for vector in vectors])


class _Verdict(NamedTuple):
    error: float
    has_masked: bool


class _System:
    """One call's inputs, in float64 on the Jacobian's device. Vectors over samples are columns."""

    def __init__(
        self,
        matrix: Matrix,
        advantages: Tensor,
        ratio: Tensor | None,
        damping: float,
        previous: Tensor | None,
    ) -> None:
        self.matrix, self.damping = matrix, damping
        self.samples, self.wide = len(advantages), widest(matrix.device)
        advantages = advantages.to(matrix.device, self.wide)
        self.advantages = advantages.unsqueeze(1) if advantages.dim() == 1 else advantages
        ones = advantages.new_ones(self.samples) if ratio is None else ratio
        self.ratio = ones.to(matrix.device, self.wide)
        self.scale = (self.ratio / self.samples).sqrt_().unsqueeze(1)
        if previous is not None:
            previous = previous.to(
                matrix.device, torch.promote_types(previous.dtype, torch.float32)
            )
        self.previous = previous
        self.inexact = False  # set with an x whose step misses the promise

    def is_finite(self) -> bool:
        given = [self.advantages, self.ratio, self.matrix.squared_norms(self.wide)]
        given += [] if self.previous is None else [self.previous]
        return math.isfinite(self.damping) and all(bool(x.isfinite().all()) for x in given)

    def _judge(self, error: Tensor) -> _Verdict:
        """Bring ``error`` to the host, and with it all else that the host needs: the one sync."""
        negative = ((self.ratio < 0) & self.ratio.isfinite()).any()
        masked = (self.scale < _MASKED).any()
        estimate, is_negative, has_masked = torch.stack([error, negative, masked]).tolist()
        if is_negative:
            raise ValueError(
                f"ratio must not be negative, but holds {float(self.ratio[self.ratio < 0].min())}; "
                "pass exp(new log-probability - old log-probability)"
            )
        return _Verdict(estimate, bool(has_masked))

    def _carried(self, dtype: torch.dtype) -> Tensor:
        """H previous, computed in ``dtype``, as a column."""
        if self.previous is None:
            return torch.zeros_like(self.scale)
        return self.matrix.matvec(self.previous.to(dtype)).to(self.wide).unsqueeze(1)

    def _steps(self, y: Tensor, dtype: torch.dtype) -> list[Tensor]:
        return [self.matrix.rmatvec(column) for column in (self.scale * y).to(dtype).T]

    def _images(self, steps: list[Tensor], added: Tensor | None = None) -> Tensor:
        steps = steps if added is None else [step + added for step in steps]
        return torch.stack([self.matrix.matvec(step) for step in steps], 1)

    def _rounding(self, weights: Tensor, squared_norms: Tensor) -> Tensor:
        """The error of H^T w, for each column w of ``weights``, from rounding alone."""
        # The terms are rounded, and then the running sum, which added about sqrt(N) / 8 as much.
        growth = 1 + math.sqrt(self.samples) / 4
        return (squared_norms @ weights.square()).sqrt_() * (growth * torch.finfo(self.wide).eps)

    def _is_lost(self, x: Tensor, step_norms: Tensor, squared_norms: Tensor) -> Tensor:
        """For each column of ``x``, whether its step is too small beside its terms."""
        return self._rounding(self.scale.square() * x, squared_norms) > _PROMISED * step_norms

    def _is_nonzero(self, b: Tensor, squared_norms: Tensor) -> Tensor:
        """For each column, whether there is a step at all: it is zero just when H^T (s^2 b) is."""
        noise = self._rounding(self.scale.square() * b, squared_norms)
        return _norms(self._steps(self.scale * b, self.wide)) > 10 * noise

    def in_parameter_space(self) -> Tensor | None:
        """The step u solves (H^T diag(s^2) H + damping I) u = H^T (s^2 b), and gives x."""
        dense = self.matrix.dense(self.wide)
        b = self.advantages - self._carried(self.wide)
        weighted = dense * self.ratio.unsqueeze(1).div(self.samples)
        fisher = Gram(dense.shape[1], self.wide, dense.device, (), weighted.T @ dense)
        solver, _ = factorise(fisher, dense.new_ones(dense.shape[1]), self.damping)
        step = solver(weighted.T @ b)
        x = (b - dense @ step) / self.damping
        # Dividing by the damping magnifies the error of the step, so correct it once.
        x -= dense @ solver(weighted.T @ x - step)
        squared_norms = torch.linalg.vector_norm(dense, dim=1).square_()
        self.matrix.remember_squared_norms(squared_norms)
        lost = self._is_lost(x, torch.linalg.vector_norm(step, dim=0), squared_norms)
        count = self._judge(x.sum() * 0 + lost.sum()).error
        if math.isnan(count) or not math.isfinite(self.damping):
            return None
        self.inexact = count > 0 and bool((lost & self._is_nonzero(b, squared_norms)).any())
        return x

    def in_sample_space(self) -> Tensor | None:
        if self.advantages.shape[1] == 0:
            return self.advantages.clone()
        for dtype in dict.fromkeys((self.matrix.working(), self.wide)):
            if (x := self._attempt(dtype)) is not None:
                return x
            if not self.is_finite():
                break
        return None

    def _attempt(self, dtype: torch.dtype) -> Tensor | None:
        """Solve with a Gram matrix of ``dtype``; None if that cannot be made accurate."""
        solver, squared_norms = factorise(self.matrix.gram(dtype), self.scale[:, 0], self.damping)
        self.matrix.remember_squared_norms(squared_norms)
        shares = self.scale.square() * squared_norms.unsqueeze(1)  # the undamped diagonal
        carried = self._carried(dtype)
        b = self.advantages - carried
        y, error = self._solve_and_estimate(solver, b, carried, shares)
        verdict = self._judge(error * torch.finfo(dtype).eps)
        precise, pending = dtype, None
        if not verdict.error <= _TRUSTED:
            # Each right-hand side is refined on its own, and a new Gram matrix serves them all.
            worthwhile = verdict.error <= _REFINABLE and y.shape[1] <= 4
            if math.isnan(verdict.error) or not (worthwhile or dtype == self.wide):
                return None
            precise = self.wide
            if dtype != self.wide:  # H previous is redone within each product with the step
                b, pending = self.advantages, self.previous
            if not self._refine(solver, b, pending, y, shares, trusted=dtype != self.wide):
                return None
            if dtype == self.wide:  # any smaller estimate rules this out
                step_norms = _norms(self._steps(y, self.wide))
                x = (y / self.scale).where(self.scale >= _MASKED, 0)
                lost = self._is_lost(x, step_norms, squared_norms)
                self.inexact = bool((lost & self._is_nonzero(b, squared_norms)).any())
        x = y / self.scale
        if verdict.has_masked:
            own = (b - self._images(self._steps(y, precise), pending)) / self.damping
            x = torch.where(self.scale < _MASKED, own, x)
        return x

    def _solve_and_estimate(
        self, solver: Solver, b: Tensor, carried: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """y, and its relative error or the step's, whichever is larger, in units of epsilon.

        Forming and factorising the matrix M perturbs entry (i, j) by about eps sqrt(d_i d_j), where
        d is its diagonal. That acts on y like noise of size eps sqrt(d_i) |sqrt(d) y| on the right-
        hand side, so solving for a few columns of such noise shows what it does.
        """
        root = (shares + self.damping).sqrt_()
        rhs = torch.cat([self.scale * b, root * _probes(self.samples, root.device)], 1)
        solution = solver(rhs)
        columns = b.shape[1]
        y = solution[:, :columns]
        lengths = solution.square().sum(0)
        energies = (solution * rhs).sum(0)  # |H^T (s y)|^2 + damping |y|^2
        noise = (root * y).square_().sum(0)
        if self.previous is not None:  # H previous is rounded too, before or after it cancels
            typical = self.previous.norm().to(self.wide).square() / len(self.previous)
            noise += typical + (self.scale * carried / root).square_().mean()
        # The margin covers the error of y itself in a difference that can cancel.
        steps = energies[:columns] - (1 + 2 * _TRUSTED) * self.damping * lengths[:columns]
        tiny = torch.finfo(self.wide).tiny
        of_step = energies[columns:].mean() / steps.clamp_min(tiny)
        of_y = lengths[columns:].mean() / lengths[:columns].clamp_min(tiny)
        squared = (noise * torch.maximum(of_step, of_y)).where(lengths[:columns] != 0, 0)
        return y, squared.max().sqrt()

    def _refine(
        self,
        solver: Solver,
        b: Tensor,
        pending: Tensor | None,
        y: Tensor,
        shares: Tensor,
        trusted: bool,
    ) -> bool:
        """Correct ``y`` in place by float64 residuals, taken through H and not through the Gram.

        The right-hand side is ``b - H pending``. A ``trusted`` solver is right to a digit or more.
        """
        steps, last, limits = self._steps(y, self.wide), 1.0, torch.finfo(self.wide)
        for _ in range(_ROUNDS):
            residual = self.scale * (b - self._images(steps, pending)) - self.damping * y
            correction = solver(residual)
            y += correction
            of_y = _norms(correction.T) / _norms(y.T).clamp_min(limits.tiny)
            # This is |move|^2 + damping |correction|^2, so it can spare the move's product.
            energy = (correction * residual).sum(0)
            if trusted and torch.maximum(energy.sqrt() / _norms(steps), of_y).max() <= _CONVERGED:
                return True
            moves = self._steps(correction, self.wide)
            for step, move in zip(steps, moves, strict=True):
                step += move
            # A step that cancels to nothing is only known down to the rounding of its terms.
            floor = (shares * y.square()).sum(0).sqrt() * (10 * limits.eps / _CONVERGED)
            of_step = _norms(moves) / torch.maximum(_norms(steps), floor).clamp_min(limits.tiny)
            change = float(torch.maximum(of_step, of_y).max())
            if change <= _CONVERGED:
                return True
            if not change <= last / 10:
                break
            last = change
        return False
