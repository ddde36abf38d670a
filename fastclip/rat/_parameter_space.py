"""The system over H's columns, for many more rows than parameters.

With W = diag(ratio) / N, the step u solves (H^T W H + damping I) u = H^T W b, and gives
x = (b - H u) / damping. H is formed a slab of rows at a time, so memory grows with P^2 and N alone.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fastclip.per_sample._matrix import memory
from fastclip.per_sample._matrix.gram import SCRATCH, Gram, add_terms, plain_term
from fastclip.rat._cholesky import Solver, factorise
from fastclip.rat._system import PROMISED, ROUNDS, Solution, System

# Fewer rows than this would make a slab's product wait for the P x P matrix that it is added to.
_FEWEST_ROWS = 512
# These, about 8 MB each, are formed only once. The rest are formed again for each pass.
_KEPT_SLABS = 4


class ParameterSpace:
    """Solves for u in float64: by Cholesky, or by QR if squaring H has lost the damping."""

    def __init__(self, system: System) -> None:
        self.system = system
        matrix = system.matrix
        size, itemsize = matrix.size, system.wide.itemsize
        memory.require(
            matrix.device,
            f"the system over {size} parameters, with room to factorise it,",
            {f"two {size} x {size} matrices": 2 * size**2 * itemsize},
            "train fewer parameters, or use natural.ConjugateGradient, which forms no matrix",
        )
        height = max(SCRATCH // 2 // max(size, 1), _FEWEST_ROWS)
        height += -height % system.outputs
        self.ranges = [slice(start, start + height) for start in range(0, matrix.rows, height)]
        self.kept: list[Tensor] = []
        self.norms: list[Tensor] = []  # of each slab's rows, before centring
        self.means = None
        if system.center:
            shares = system.shares.flatten(0, 1)
            self.means = system.ratio.new_zeros(system.outputs, size)
            for rows in self.ranges:
                slab = matrix.dense(system.wide, rows).mul_(shares[rows])
                self.means += system.by_sample(slab).sum(0)

    def _slabs(self) -> Iterator[tuple[slice, Tensor]]:
        """The rows of H, centred if that was asked. They must not be written to."""
        for index, rows in enumerate(self.ranges):
            if index < len(self.kept):
                yield rows, self.kept[index]
                continue
            slab = self.system.matrix.dense(self.system.wide, rows)
            if index == len(self.norms):
                self.norms.append(torch.linalg.vector_norm(slab, dim=1))
            if self.means is not None:
                self.system.by_sample(slab).sub_(self.means)
            if index < _KEPT_SLABS:
                self.kept.append(slab)
            yield rows, slab

    def solve(self) -> Solution | None:
        """None if an input is not finite, or if float64 cannot solve the system."""
        system = self.system
        solver, b, rhs = self._normal_equations()
        squared_norms = torch.cat(self.norms).square_()
        solution = self._refine(solver, b, rhs, squared_norms)
        if solution is None and system.is_finite():
            solution = self._refine(self._by_qr(), b, rhs, squared_norms)
        if solution is None or not math.isfinite(system.damping):
            return None
        system.matrix.remember_squared_norms(squared_norms)
        return solution

    def solve_directly(self) -> tuple[Tensor, Tensor]:
        """x after a fixed number of corrections, and whether its step may miss the promise."""
        system = self.system
        solver, b, rhs = self._normal_equations()
        squared_norms = torch.cat(self.norms).square_()
        *_, (x, excess, lost) = itertools.islice(self._rounds(solver, b, rhs, squared_norms), 2)
        inexact = (lost & system.is_nonzero(b, squared_norms)).any()
        is_finite = (squared_norms.sum() + rhs.sum() + system.scale.sum()).isfinite()
        x = system.centered(x).where((excess <= 1) & is_finite, torch.nan)
        return x, (inexact | ~(excess <= 1)) & is_finite

    def _normal_equations(self) -> tuple[Solver, Tensor, Tensor]:
        """A solver for the step's system, b, and H^T W b."""
        system, size = self.system, self.system.matrix.size
        b = system.advantages.clone()
        fisher, rhs = b.new_empty(size, size), b.new_zeros(size, b.shape[1])
        for rows, slab in self._slabs():
            if system.previous is not None:
                b[rows] -= (slab @ system.previous.to(slab)).unsqueeze(1)
            rhs.addmm_(slab.T, system.weights[rows] * b[rows])
            scaled = slab * system.scale[rows]
            add_terms(fisher, [plain_term(scaled.T)], overwrite=rows.start == 0)
        gram = Gram(size, system.wide, b.device, (), fisher)
        return factorise(gram, b.new_ones(size), system.damping)[0], b, rhs

    def _by_qr(self) -> Solver:
        """The same triangular factor, found without squaring H's condition number."""
        system = self.system
        upper = system.ratio.new_full((system.matrix.size,), math.sqrt(system.damping)).diag()
        for rows, slab in self._slabs():
            upper = torch.linalg.qr(torch.cat([slab * system.scale[rows], upper]), mode="r").R
        return lambda rhs: torch.cholesky_solve(rhs, upper, upper=True)

    def _subtract(self, x: Tensor, vectors: Tensor) -> Tensor:
        """Take ``H vectors`` from ``x`` in place, and return the step that x then gives."""
        step = torch.zeros_like(vectors)
        for rows, slab in self._slabs():
            x[rows].addmm_(slab, vectors, alpha=-1)
            step.addmm_(slab.T, self.system.weights[rows] * x[rows])
        return step

    def _rounds(
        self, solver: Solver, b: Tensor, rhs: Tensor, squared_norms: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Correct u and x together, keeping ``x = (b - H u) / damping``.

        The step that x gives is then off by no more than its gap from u, however poor the solver.
        Dividing by the damping magnifies the error of u, so one correction is always made.
        Each round gives x, the gap over what is allowed, and the columns that rounding has lost.
        """
        system, damping = self.system, self.system.damping
        step, x = solver(rhs), b / damping
        gap = self._subtract(x, step / damping) - step
        while True:
            correction = solver(gap)
            step += damping * correction
            gap = self._subtract(x, correction) - step
            length = torch.linalg.vector_norm(step, dim=0)
            rounding = system.rounding(system.weights * x, squared_norms)
            lost = rounding > PROMISED * length
            # A step that cancels to nothing is only known down to the rounding of its terms.
            allowed = torch.maximum(length * (PROMISED / 10), rounding)
            sizes = torch.linalg.vector_norm(gap, dim=0)
            yield x, (sizes / allowed).where(sizes != 0, 0).max(), lost

    def _refine(
        self, solver: Solver, b: Tensor, rhs: Tensor, squared_norms: Tensor
    ) -> Solution | None:
        system, last = self.system, math.inf
        for x, excess, lost in itertools.islice(
            self._rounds(solver, b, rhs, squared_norms), ROUNDS
        ):
            # Once converged, -1 says that a column is lost, so that one sync brings both.
            error = system.judge(torch.where(excess <= 1, -lost.any().to(x.dtype), excess)).error
            if error <= 0:
                inexact = error < 0 and bool((lost & system.is_nonzero(b, squared_norms)).any())
                return Solution(system.centered(x), inexact=inexact)
            if not error <= last / 10:
                break
            last = error
        return None
