"""The system over H's rows, in the cheapest precision that can be shown to be enough."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from fastclip._backends.batch import widest
from fastclip._backends.choice import kernels_allowed
from fastclip.rat._cholesky import Solver, factorise, solver_for
from fastclip.rat._system import MASKED, PROMISED, ROUNDS, Solution, System, norms

# The estimated relative error of the step below which a solution is returned as it is. On policies
# from well-conditioned to singular, the true error was 0.02 to 1.5 times the estimate.
_TRUSTED = 4e-5
# Above this estimate, refinement would converge more slowly than float64 starts over.
_REFINABLE = 3e-2
# A correction this small leaves far less behind: each round gains at least a digit.
_CONVERGED = 1e-4
_PROBES = 3
# An s that adds nothing to the step, and from which float64 still recovers x = y / s in full.
_FAINTEST = 1e-100
_NOTHING = 1e-6


def _new_probes(rows: int, device: torch.device) -> Tensor:
    """Fixed Gaussian columns: the same input gives the same x, and no global generator moves."""
    index = torch.arange(1, rows * _PROBES + 1, device=device)
    mixed = index * 2654435761 % 2147483647  # a hash, since a copy from the host would sync
    for _ in range(2):
        mixed = (mixed * mixed + index) % 2147483647
    uniform = (mixed % 2**20 + 0.5).to(widest(device)) / 2**20
    return (torch.erfinv(2 * uniform - 1) * math.sqrt(2)).view(rows, _PROBES)


_kept_probes = functools.lru_cache(maxsize=8)(_new_probes)


def _probes(rows: int, device: torch.device) -> Tensor:
    # A tensor made under a torch mode may be fake, and must not outlive the call.
    return (_kept_probes if kernels_allowed() else _new_probes)(rows, device)


class _Centered:
    """Solves with the centred H, given a solver for H itself and centred right-hand sides.

    Centring is the constraint E^T y = 0, where column k of E holds s on the rows of output k. A
    combination of the solutions for E's columns restores it, as a Lagrange multiplier would.
    """

    removed: Tensor  # that combination, in the last solve

    def __init__(self, system: System, solver: Solver, scale: Tensor) -> None:
        self.solver = solver
        identity = torch.eye(system.outputs, dtype=system.wide, device=system.matrix.device)
        roots = (system.by_sample(scale) * system.totals.rsqrt()).where(system.totals != 0, 0)
        self.basis = (roots * identity).flatten(0, 1)  # E, with unit columns
        self.responses = solver(self.basis)
        masked = identity * (self.basis == 0).all(0)  # an output without weight has no mean
        self.uncouple = solver_for(self.basis.T @ self.responses + masked)

    def __call__(self, rhs: Tensor) -> Tensor:
        y = self.solver(rhs)
        self.removed = self.responses @ self.uncouple(self.basis.T @ y)
        y -= self.removed
        return y.sub_(self.basis @ (self.basis.T @ y))  # what that difference left by rounding


class SampleSpace:
    """Solves for y with a Cholesky factor of the Gram matrix."""

    def __init__(self, system: System) -> None:
        self.system = system

    def _factorise(self, dtype: torch.dtype, scale: Tensor) -> tuple[Solver, Tensor]:
        system = self.system
        solver, squared_norms = factorise(system.matrix.gram(dtype), scale.view(-1), system.damping)
        return _Centered(system, solver, scale) if system.center else solver, squared_norms

    def _in_float64(self) -> tuple[Solver, Tensor, Tensor, Tensor]:
        """A solver, the right-hand sides, s, and the rows' squared norms."""
        system = self.system
        scale, b = system.scale.clamp_min(_FAINTEST), system.advantages
        solver, squared_norms = self._factorise(system.wide, scale)
        system.matrix.remember_squared_norms(squared_norms)
        if system.previous is not None:
            b = b - system.centered(self._carried(system.wide))
        return solver, scale * b, scale, squared_norms

    def solve_if_easy(self) -> Solution | None:
        """Straight in float64, if a bound on its error spares the estimate."""
        damping = self.system.damping
        solver, rhs, scale, squared_norms = self._in_float64()
        y = solver(rhs)
        lengths = torch.linalg.vector_norm(torch.stack([rhs.sub(y, alpha=damping), rhs]), dim=1)
        condition = float(squared_norms @ self.system.weights) / damping + 1
        rounding = condition * math.sqrt(abs(condition)) * torch.finfo(y.dtype).eps
        is_easy = all(
            0 <= rounding * whole < PROMISED * fitted / 10
            for fitted, whole in zip(*lengths.tolist(), strict=True)
        )
        return Solution(y / scale, inexact=False) if is_easy else None

    def solve_directly(self) -> tuple[Tensor, Tensor]:
        """x from float64 alone, with no look at a value, and the largest relative error of a step.

        The estimate is that of `_solve_and_estimate`, from one probe. Nothing can follow it up,
        so it must also hold where y is nearly all damping, as it is for duplicate samples.
        """
        system, damping, eps = self.system, self.system.damping, torch.finfo(torch.float64).eps
        solver, b, scale, squared_norms = self._in_float64()
        shares = squared_norms * system.weights.view(-1)
        probe = torch.arange(len(b), dtype=b.dtype, device=b.device).square_().cos_()
        rhs = torch.cat([b, probe.mul_(shares.sqrt()).unsqueeze(1)], 1)
        y = solver(rhs)
        fitted = rhs.sub(y, alpha=damping)  # s H step, whose product with y is |step|^2
        squares = y * y
        if isinstance(solver, _Centered):
            squares += 2 * solver.removed.square()
        noise, energies, trace = shares @ squares, (y * fitted).sum(0), shares.sum()
        # Where that product is lost in rounding, this bound is not. A step that cancels to
        # nothing is not held to a relative error.
        bounds = fitted.square_().addcmul_(rhs, rhs, value=_NOTHING**2).sum(0).div_(trace)
        steps = torch.maximum(energies.sub(noise, alpha=10 * eps), bounds)
        gain = energies[-1].abs().add_(1 + len(b) / 16)  # of the solve, and of the step's own sum
        error = noise.div_(steps)[:-1].max().mul_(gain).sqrt_().mul_(eps)
        # With no y to go by, the trace alone says whether the damping is lost.
        error = torch.where(error.isnan(), trace.mul_(eps / damping), error)
        spoilt = energies.sum().mul_(0)  # NaN if anything is not finite
        return torch.addcdiv(spoilt, y[:, :-1], scale), error

    def solve(self, dtype: torch.dtype) -> Solution | None:
        """Solve with a Gram matrix of ``dtype``; None if that cannot be made accurate."""
        system = self.system
        matrix, scale, wide = system.matrix, system.scale, system.wide
        solver, squared_norms = self._factorise(dtype, scale)
        shares = system.weights * squared_norms.unsqueeze(1)  # the undamped diagonal
        carried = self._carried(dtype)
        b = system.advantages - system.centered(carried)
        y, error = self._solve_and_estimate(solver, b, carried, shares)
        verdict = system.judge(error * torch.finfo(dtype).eps)
        precise, pending, inexact = dtype, None, False
        if not verdict.error <= _TRUSTED:
            # Each right-hand side is refined on its own, and a new Gram matrix serves them all.
            worthwhile = verdict.error <= _REFINABLE and y.shape[1] <= 4
            if math.isnan(verdict.error) or not (worthwhile or dtype == wide):
                return None
            precise = wide
            if dtype != wide:  # H previous is redone within each product with the step
                b, pending = system.advantages, system.previous
            if not self._refine(solver, b, pending, y, shares, trusted=dtype != wide):
                return None
            if dtype == wide:  # any smaller estimate rules this out
                rounding = system.rounding(scale * y, squared_norms)
                lost = rounding > PROMISED * norms(self._steps(y, wide))
                inexact = bool((lost & system.is_nonzero(b, squared_norms)).any())
        x = y / scale
        if verdict.has_masked:
            own = (b - self._products(self._steps(y, precise), pending)) / system.damping
            x = torch.where(scale < MASKED, own, x)
        matrix.remember_squared_norms(squared_norms)
        return Solution(x, inexact=inexact)

    def _carried(self, dtype: torch.dtype) -> Tensor:
        """H previous, computed in ``dtype``, as a column."""
        system = self.system
        if system.previous is None:
            return torch.zeros_like(system.scale)
        return (
            system.matrix.matvec(system.previous.to(dtype=dtype)).to(dtype=system.wide).unsqueeze(1)
        )

    def _steps(self, y: Tensor, dtype: torch.dtype) -> list[Tensor]:
        return self.system.steps((self.system.scale * y).to(dtype))

    def _products(self, steps: list[Tensor], added: Tensor | None) -> Tensor:
        """H (step + added) for each step, as columns."""
        steps = steps if added is None else [step + added for step in steps]
        products = torch.stack([self.system.matrix.matvec(step) for step in steps], 1)
        return self.system.centered(products)

    def _solve_and_estimate(
        self, solver: Solver, b: Tensor, carried: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """y, and its relative error or the step's, whichever is larger, in units of epsilon.

        Forming and factorising the matrix M perturbs entry (i, j) by about eps sqrt(d_i d_j), where
        d is its diagonal. That acts on y like noise of size eps sqrt(d_i) |sqrt(d) y| on the right-
        hand side, so solving for a few columns of such noise shows what it does.
        """
        system = self.system
        root = (shares + system.damping).sqrt_()
        rhs = torch.cat([system.scale * b, root * _probes(len(root), root.device)], 1)
        solution = solver(rhs)
        columns = b.shape[1]
        y = solution[:, :columns]
        lengths = solution.square().sum(0)
        energies = (solution * rhs).sum(0)  # |H^T (s y)|^2 + damping |y|^2
        noise = (root * y).square_().sum(0)
        if isinstance(solver, _Centered):  # y is a difference, and both its terms were rounded
            noise += 2 * (root * solver.removed[:, :columns]).square_().sum(0)
        if system.previous is not None:  # H previous is rounded too, before or after it cancels
            typical = system.previous.norm().to(system.wide).square() / len(system.previous)
            noise += typical + (system.scale * carried / root).square_().mean()
        # The margin covers the error of y itself in a difference that can cancel.
        steps = energies[:columns] - (1 + 2 * _TRUSTED) * system.damping * lengths[:columns]
        tiny = torch.finfo(system.wide).tiny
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
        *,
        trusted: bool,
    ) -> bool:
        """Correct ``y`` in place by float64 residuals, taken through H and not through the Gram.

        The right-hand side is ``b - H pending``. A ``trusted`` solver is right to a digit or more.
        """
        system = self.system
        steps, last, limits = self._steps(y, system.wide), 1.0, torch.finfo(system.wide)
        for _ in range(ROUNDS):
            residual = system.scale * (b - self._products(steps, pending)) - system.damping * y
            correction = solver(residual)
            y += correction
            of_y = norms(correction.T) / norms(y.T).clamp_min(limits.tiny)
            # This is |move|^2 + damping |correction|^2, so it can spare the move's product.
            energy = (correction * residual).sum(0)
            if trusted and torch.maximum(energy.sqrt() / norms(steps), of_y).max() <= _CONVERGED:
                return True
            moves = self._steps(correction, system.wide)
            for step, move in zip(steps, moves, strict=True):
                step += move
            # A step that cancels to nothing is only known down to the rounding of its terms.
            floor = (shares * y.square()).sum(0).sqrt() * (10 * limits.eps / _CONVERGED)
            of_step = norms(moves) / torch.maximum(norms(steps), floor).clamp_min(limits.tiny)
            change = float(torch.maximum(of_step, of_y).max())
            if change <= _CONVERGED:
                return True
            if not change <= last / 10:
                break
            last = change
        return False
