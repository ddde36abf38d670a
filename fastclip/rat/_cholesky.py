"""Solves with ``diag(scale) gram diag(scale) + damping I``."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fastclip._native import C
from fastclip.per_sample._matrix.gram import Gram, is_native, native_terms

Solver = Callable[[Tensor], Tensor]


def factorise(gram: Gram, scale: Tensor, damping: float) -> tuple[Solver, Tensor]:
    """Use ``gram`` up; return a solver for (N, K) right-hand sides, and the diagonal of ``gram``.

    Both are in the dtype of ``scale``. If rounding has left the matrix indefinite, the solver
    returns NaN: raising would cost a host sync.
    """
    build = _on_kernels if is_native(gram.terms, gram.rest, scale) else _on_torch
    return build(gram, scale, damping)


def _on_kernels(gram: Gram, scale: Tensor, damping: float) -> tuple[Solver, Tensor]:
    diagonal, wide = scale.new_empty(len(scale)), gram.dtype == torch.float64
    terms = native_terms(gram.terms)
    factor = C.linalg.Cholesky(gram.rest, terms, wide, scale.contiguous(), damping, diagonal)

    def solve(rhs: Tensor) -> Tensor:
        solution = rhs.clone(memory_format=torch.contiguous_format)
        factor.solve_(solution)
        return solution

    return solve, diagonal


def _on_torch(gram: Gram, scale: Tensor, damping: float) -> tuple[Solver, Tensor]:
    matrix, dtype = gram.lower(), gram.dtype
    diagonal = matrix.diagonal().to(scale.dtype, copy=True)
    scale = scale.to(dtype)
    matrix.mul_(scale).mul_(scale.unsqueeze(1)).diagonal().add_(damping)
    factor, info = torch.linalg.cholesky_ex(matrix)

    def solve(rhs: Tensor) -> Tensor:
        unit = rhs.abs().amax(0).clamp_min(torch.finfo(rhs.dtype).tiny)  # keeps float32 in range
        half = torch.linalg.solve_triangular(factor, (rhs / unit).to(dtype), upper=False)
        solution = torch.linalg.solve_triangular(factor.T, half, upper=True)
        return (solution * unit).where(info == 0, torch.nan)

    return solve, diagonal
