"""The Gram matrix of gradients that are given as sums of outer products."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastclip._backends.batch import widest
from fastclip._backends.choice import cpu_kernels_allowed
from fastclip._backends.gram_check import gram_kernel
from fastclip._native import C

# Elements in a temporary: large enough for full-speed products, small beside any N x N matrix
# that would need several of them.
SCRATCH = 2**21
# Triton gives a tile to one program. Beyond this width, cuBLAS shares a plain product out better.
_WIDEST_PLAIN = 1024
# A device may sum a product in one chain. With no float64, a longer one errs more than solve sees.
_LONGEST_CHAIN = 512


def row_ranges(rows: int, elements: int, like: Tensor) -> list[slice]:
    """Ranges of rows whose temporaries, of ``elements`` a row, stay small.

    On the CPU they stay in cache. Elsewhere they are larger, since each range costs launches.
    """
    step = max(1, (SCRATCH // 4 if like.is_cpu else 8 * SCRATCH) // max(1, elements))
    return [slice(start, start + step) for start in range(0, rows, step)]


class Term(NamedTuple):
    """Adds ``sum over t, s of (left[i,t] . left[j,s]) (right[i,t] . right[j,s] + constant)``."""

    left: Tensor  # (N, T, rows)
    right: Tensor  # (N, T, columns); with no columns and constant 1, the plain Gram of left
    constant: float


def plain_term(values: Tensor) -> Term:
    """The term for ``values @ values.T``."""
    return Term(values.unsqueeze(1), values.new_empty(values.shape[0], 1, 0), 1.0)


class Damped(NamedTuple):
    """Asks for ``diag(scale) gram diag(scale) + damping I``, and for the diagonal of ``gram``."""

    scale: Tensor
    damping: float
    diagonal: Tensor


class Gram(NamedTuple):
    """A Gram matrix whose terms are still to be summed, which a Cholesky can do in place."""

    samples: int
    dtype: torch.dtype
    device: torch.device
    terms: Sequence[Term]
    rest: Tensor | None  # (N, N); its lower triangle holds what is not among the terms

    def lower(self, damped: Damped | None = None) -> Tensor:
        """An (N, N) tensor whose lower triangle is the sum. This uses ``rest`` up."""
        gram = self.rest
        if gram is None:
            gram = torch.empty(self.samples, self.samples, dtype=self.dtype, device=self.device)
        if damped is None:
            add_terms(gram, self.terms, overwrite=self.rest is None)
        else:
            _add_by_torch_or_triton(gram, self.terms, damped, overwrite=self.rest is None)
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
        _add_by_torch_or_triton(gram, terms, None, overwrite=overwrite)


def _suits_triton(term: Term, source: torch.dtype) -> bool:
    left, right, _ = term
    if left.shape[1] != 1 or not (right.numel() or left.shape[2] <= _WIDEST_PLAIN):
        return False
    return all(type(x) is Tensor and x.dtype == source and x.is_contiguous() for x in (left, right))


def _add_by_torch_or_triton(
    gram: Tensor, terms: Sequence[Term], damped: Damped | None, *, overwrite: bool
) -> None:
    source = gram.dtype if terms and terms[0].left.dtype == gram.dtype else torch.float32
    fused = [term for term in terms if _suits_triton(term, source)]
    kernel = gram_kernel(gram.device, source, gram.dtype) if fused and len(gram) else None
    if kernel is not None:
        terms = [term for term in terms if not _suits_triton(term, source)]
    if terms or kernel is None:
        _add_by_tiles(gram.zero_() if overwrite else gram, terms)
    if kernel is not None:
        kernel(gram, fused, damped, overwrite=overwrite and not terms)
    elif damped is not None:
        damped.diagonal.copy_(gram.diagonal())
        scale = damped.scale.to(gram.dtype)
        gram.mul_(scale).mul_(scale.unsqueeze(1)).diagonal().add_(damped.damping)


def _product(first: Tensor, second: Tensor) -> Tensor:
    if len(second) <= _LONGEST_CHAIN or widest(first.device) == torch.float64:
        return first.mm(second)
    pieces = map(torch.mm, first.split(_LONGEST_CHAIN, 1), second.split(_LONGEST_CHAIN))
    return functools.reduce(Tensor.add_, pieces)


def _add_by_tiles(gram: Tensor, terms: Sequence[Term]) -> None:
    samples = gram.shape[0]
    for left, right, constant in terms:
        tokens = left.shape[1]
        sides = [x.flatten(0, 1).to(gram.dtype) for x in (left, right)[: 2 if right.numel() else 1]]
        for rows in row_ranges(samples, samples * tokens**2 // 4, gram):
            stop = min(rows.stop, samples)
            out, pairs = gram, [(x, x.t()) for x in sides]
            if rows.start or stop < samples:
                out, here = gram[rows, :stop], slice(rows.start * tokens, stop * tokens)
                pairs = [(x[here], x[: stop * tokens].t()) for x in sides]
            if len(pairs) == 1:  # A plain term has one token.
                out.add_(_product(*pairs[0]), alpha=constant)
                continue
            grads, inputs = (_product(*pair) for pair in pairs)
            inputs = inputs.add_(constant) if constant else inputs
            if tokens == 1:
                out.addcmul_(grads, inputs)
            else:
                out += grads.mul_(inputs).view(len(out), tokens, stop, tokens).sum((1, 3))


def mirror(gram: Tensor) -> Tensor:
    """Copy the lower triangle of ``gram`` over the upper, in place."""
    if is_native((), gram):
        C.linalg.mirror(gram)
        return gram
    return gram.tril_().add_(gram.tril(-1).T)
