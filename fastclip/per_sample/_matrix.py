"""H as a row of blocks: the interface on which ``Jacobian``, ``rat`` and ``natural`` are built."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastclip.per_sample import _memory
from fastclip.per_sample._blocks import Block
from fastclip.per_sample._gram import Gram, Term
from fastclip.per_sample._precision import working

# Each live K-FAC estimate, with the parameters whose layers it will read.
factor_readers: weakref.WeakKeyDictionary[object, Sequence[Tensor]] = weakref.WeakKeyDictionary()


def factors_wanted(parameter: Tensor) -> bool:
    """Whether a layer's factors are worth keeping even beside a gradient that is stored whole."""
    return any(parameter is each for read in list(factor_readers.values()) for each in read)


class LinearLayer(NamedTuple):
    """A weight's factors, for K-FAC: row i's gradient is ``left[i].T @ right[i]``."""

    weight: int  # a position among the parameters
    bias: int | None  # set if the layer adds this bias, and nothing else uses it
    left: Tensor  # (rows, T, rows of the weight): the output gradients
    right: Tensor  # (rows, T, columns of the weight): the inputs
    transposed: bool  # the layer is x @ weight, so left holds the inputs and right the gradients

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of groups, and the outputs and the inputs of each."""
        rows, columns = self.left.shape[2], self.right.shape[2]
        return (1, columns, rows) if self.transposed else (1, rows, columns)

    def slabs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The output gradients and the inputs of a few rows at a time: (groups, rows, T, width)."""
        grads, inputs = (self.right, self.left) if self.transposed else (self.left, self.right)
        yield grads.unsqueeze(0), inputs.unsqueeze(0)


@dataclasses.dataclass(eq=False, repr=False)
class Matrix:
    """H. Its methods check nothing, expect ``plain_algebra``, and use their argument's dtype."""

    samples: int
    rows: int  # a multiple of the samples, with each sample's together
    names: Sequence[str]
    sizes: Sequence[int]
    blocks: Sequence[Block | None]  # None for a parameter that was not used
    dtype: torch.dtype
    device: torch.device
    parameters: Sequence[Tensor] = ()
    layers: Sequence[LinearLayer] = ()
    dropped: Sequence[int] = ()  # weights left out of the layers to save memory
    known_squared_norms: Tensor | None = None

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def working(self) -> torch.dtype:
        return working(self.dtype, self.device)

    def remember_squared_norms(self, squared_norms: Tensor) -> None:
        """Spare a later weighted sum from measuring the rows again."""
        self.known_squared_norms = squared_norms

    def _columns(self, compute: Callable[[Block], Tensor], dtype: torch.dtype) -> Tensor:
        return torch.cat([
            compute(block) if block else torch.zeros(size, dtype=dtype, device=self.device)
            for size, block in zip(self.sizes, self.blocks, strict=True)
        ])  # fmt: skip

    def matvec(self, vector: Tensor) -> Tensor:
        total = vector.new_zeros(self.rows)
        pieces = vector.contiguous().split(list(self.sizes))
        for block, piece in zip(self.blocks, pieces, strict=True):
            if block is not None:
                total += block.matvec(piece)
        return total

    def rmatvec(self, weights: Tensor) -> Tensor:
        weights = weights.contiguous()
        return self._columns(lambda block: block.rmatvec(weights), weights.dtype)

    def diag(self, dtype: torch.dtype) -> Tensor:
        return self._columns(lambda block: block.diag(dtype), dtype)

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        return torch.stack([block.squared_norms(dtype) for block in self.blocks if block]).sum(0)

    def dense(self, dtype: torch.dtype, rows: slice | None = None) -> Tensor:
        """H itself, or a range of its rows that starts and stops between samples."""
        count = self.rows if rows is None else len(range(self.rows)[rows])
        _memory.require(
            self.device,
            f"the dense {count} x {self.size} Jacobian",
            {n: count * s * dtype.itemsize for n, s in zip(self.names, self.sizes, strict=True)},
            "use fewer samples, or gram(), matvec() and rmatvec(), which do not form it",
        )
        dense = torch.zeros(count, self.size, dtype=dtype, device=self.device)
        for block, out in zip(self.blocks, dense.split(list(self.sizes), 1), strict=True):
            if block is not None:
                (block if rows is None else block.select(rows)).add_dense(out)
        return dense

    def gram(self, dtype: torch.dtype) -> Gram:
        rows = self.rows
        _memory.require(
            self.device,
            f"the Gram matrix of {rows} samples, with room to factorise it,",
            {f"two {rows} x {rows} matrices": 2 * rows**2 * dtype.itemsize},
            "use fewer samples",
        )
        shares = [(block, block.gram_term(dtype)) for block in self.blocks if block]
        rest = None
        for block, term in shares:
            if term is None:
                if rest is None:
                    rest = torch.zeros(rows, rows, dtype=dtype, device=self.device)
                block.add_gram(rest)
        terms = _fuse_biases([term for _, term in shares if term])
        return Gram(rows, dtype, self.device, terms, rest)


def _fuse_biases(terms: list[Term]) -> list[Term]:
    """Fold each bias into its weight's term, with which it shares the output gradients."""
    products = [term for term in terms if term.right.numel()]
    plain = [term for term in terms if not term.right.numel()]
    sides = {
        (side.data_ptr(), side.shape): (position, side is term.right)
        for position, term in enumerate(products)
        for side in (term.left, term.right)
    }
    rest = []
    for term in plain:
        position, flipped = sides.get((term.left.data_ptr(), term.left.shape), (None, False))
        if position is None or products[position].constant:
            rest.append(term)
        else:
            left, right, _ = products[position]
            products[position] = Term(right, left, 1.0) if flipped else Term(left, right, 1.0)
    return products + rest
