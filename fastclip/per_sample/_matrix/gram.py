"""The Gram matrix of gradients that are given as sums of outer products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastclip._backends.choice import cpu_kernels_allowed
from fastclip._native import C

# Elements in a temporary: large enough for full-speed products, small beside any N x N matrix
# that would need several of them.
SCRATCH = 2**21


class Term(NamedTuple):
    """Adds ``sum over t, s of (left[i,t] . left[j,s]) (right[i,t] . right[j,s] + constant)``."""

    left: Tensor  # (N, T, rows)
    right: Tensor  # (N, T, columns); with no columns and constant 1, the plain Gram of left
    constant: float


def plain_term(values: Tensor) -> Term:
    """The term for ``values @ values.T``."""
    return Term(values.unsqueeze(1), values.new_empty(values.shape[0], 1, 0), 1.0)


class Gram(NamedTuple):
    """A Gram matrix whose terms are still to be summed, which a Cholesky can do in place."""

    samples: int
    dtype: torch.dtype
    device: torch.device
    terms: Sequence[Term]
    rest: Tensor | None  # (N, N); its lower triangle holds what is not among the terms

    def lower(self) -> Tensor:
        """An (N, N) tensor whose lower triangle is the sum. This uses ``rest`` up."""
        gram = self.rest
        if gram is None:
            gram = torch.empty(self.samples, self.samples, dtype=self.dtype, device=self.device)
        add_terms(gram, self.terms, overwrite=self.rest is None)
        return gram


def is_native(terms: Sequence[Term], *others: Tensor | None) -> bool:
    """Whether the CPU kernels may take ``terms`` and ``others``."""
    tensors = [*(side for term in terms for side in term[:2]), *others]
    plain = all(t is None or (type(t) is Tensor and t.is_cpu) for t in tensors)
    return plain and cpu_kernels_allowed()


def native_terms(terms: Sequence[Term]) -> list[Term]:
    """``terms`` in the dtypes that the kernels read.

    They do not see a lazy negation either, but it cancels in a factor's product with itself.
    """
    return [
        term
        if term.left.itemsize >= 4 and term.left.is_floating_point()
        else Term(term.left.float(), term.right.float(), term.constant)
        for term in terms
    ]


def add_terms(gram: Tensor, terms: Sequence[Term], *, overwrite: bool = False) -> None:
    """Add ``terms`` to the lower triangle of ``gram``. What lies above it is unspecified.

    With ``overwrite``, ``gram`` counts as zero, and need not be initialised.
    """
    if is_native(terms, gram):
        C.linalg.gram(gram, native_terms(terms), not overwrite)
    else:
        _add_by_tiles(gram.zero_() if overwrite else gram, terms)


def _add_by_tiles(gram: Tensor, terms: Sequence[Term]) -> None:
    samples = gram.shape[0]
    for left, right, constant in terms:
        tokens = left.shape[1]
        left, right = left.flatten(0, 1).to(gram.dtype), right.flatten(0, 1).to(gram.dtype)
        step = max(1, SCRATCH // max(1, samples * tokens**2))
        for start in range(0, samples, step):
            stop = min(start + step, samples)
            rows, columns = slice(start * tokens, stop * tokens), slice(stop * tokens)
            tile = left[rows] @ left[columns].T
            tile *= (right[rows] @ right[columns].T).add_(constant) if right.numel() else constant
            if tokens != 1:
                tile = tile.view(stop - start, tokens, stop, tokens).sum((1, 3))
            gram[start:stop, :stop] += tile


def mirror(gram: Tensor) -> Tensor:
    """Copy the lower triangle of ``gram`` over the upper, in place."""
    if is_native((), gram):
        C.linalg.mirror(gram)
        return gram
    return gram.tril_().add_(gram.tril(-1).T)
