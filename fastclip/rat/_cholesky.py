"""Solves with ``diag(scale) gram diag(scale) + damping I``."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fastclip._native import C
from fastclip.per_sample._matrix.gram import Damped, Gram, is_native, native_terms

Solver = Callable[[Tensor], Tensor]


def factorise(gram: Gram, scale: Tensor, damping: float) -> tuple[Solver, Tensor]:
    """Use ``gram`` up; return a solver for (N, K) right-hand sides, and the diagonal of ``gram``.

    Both are in the dtype of ``scale``. If rounding has left the matrix indefinite, the solver
    returns NaN: raising would cost a host sync.
    """
    build = _on_kernels if is_native(gram.terms, gram.rest, scale) else _on_torch
    damped = Damped(scale.contiguous(), damping, scale.new_empty(len(scale)))
    return build(gram, damped), damped.diagonal


def _on_kernels(gram: Gram, damped: Damped) -> Solver:
    wide = gram.dtype == torch.float64
    factor = C.linalg.Cholesky(gram.rest, native_terms(gram.terms), wide, *damped)

    def solve(rhs: Tensor) -> Tensor:
        solution = rhs.clone(memory_format=torch.contiguous_format)
        factor.solve_(solution)
        return solution

    return solve


def _on_torch(gram: Gram, damped: Damped) -> Solver:
    solve = solver_for(gram.lower(damped))
    if gram.dtype == torch.float64:
        return solve

    def solve_in_range(rhs: Tensor) -> Tensor:
        unit = rhs.abs().amax(0).clamp_min(torch.finfo(rhs.dtype).tiny)
        return solve((rhs / unit).to(gram.dtype)) * unit

    return solve_in_range


def solver_for(lower: Tensor) -> Solver:
    """From a matrix's lower triangle, by the calls that neither wait nor stop a graph's capture."""
    factor, failed = torch.linalg.cholesky_ex(lower)
    failed = failed.bool()

    def solve(rhs: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, rhs, upper=False)
        solution = torch.linalg.solve_triangular(factor.T, half, upper=True)
        return solution.masked_fill_(failed, torch.nan)

    return solve
