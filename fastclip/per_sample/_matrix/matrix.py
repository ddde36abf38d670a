"""H as a row of blocks: the interface on which ``Jacobian``, ``rat`` and ``natural`` are built."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastclip.per_sample._matrix import memory
from fastclip.per_sample._matrix.blocks import Block, Factored, row_ranges
from fastclip.per_sample._matrix.gram import Gram, Term, add_terms, plain_term
from fastclip.per_sample._matrix.patches import Factors, joined_sides
from fastclip.per_sample._matrix.precision import working

# Each live K-FAC estimate, with the parameters whose layers it will read.
factor_readers: weakref.WeakKeyDictionary[object, Sequence[Tensor]] = weakref.WeakKeyDictionary()


def factors_wanted(parameter: Tensor) -> bool:
    """Whether a layer's factors are worth keeping even beside a gradient that is stored whole."""
    return any(parameter is each for read in list(factor_readers.values()) for each in read)


class LinearLayer(NamedTuple):
    """For K-FAC: the factors of a weight that is used only in products, or only in convolutions."""

    weight: int  # a position among the parameters
    bias: int | None  # set if the layer adds this bias, and nothing else uses it
    transposed: bool  # the layer is x @ weight
    pieces: Sequence[Sequence[Factors]]  # for each of some disjoint sets of rows, its uses

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of groups, and the outputs and the inputs of each."""
        use = self.pieces[0][0]
        groups, rows, columns = use.groups, use.height // use.groups, use.width
        return (groups, columns, rows) if self.transposed else (groups, rows, columns)

    def slabs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The output gradients and the inputs of a few rows at a time: (groups, rows, T, width)."""
        groups = self.shape[0]
        for uses in self.pieces:
            size = sum(use.tokens * (use.height + groups * use.width) for use in uses)
            for rows in row_ranges(uses[0].count, size // 8, uses[0].tensors()[0]):
                left, right = joined_sides(uses, rows)
                yield (right, left) if self.transposed else (left, right)


@dataclasses.dataclass(eq=False, repr=False)
class Matrix:
    """H. Its methods check nothing, and use their argument's dtype.

    Call them under ``without_autocast``, on detached tensors.
    """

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
    sparse: Collection[int] = ()  # tables to which autograd would give a sparse gradient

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
        total = torch.zeros(self.rows, dtype=dtype, device=self.device)
        for block in filter(None, self.blocks):
            total += block.squared_norms(dtype)
        return total

    def dense(self, dtype: torch.dtype, rows: slice | None = None) -> Tensor:
        """H itself, or a range of its rows that starts and stops between samples."""
        count = self.rows if rows is None else len(range(self.rows)[rows])
        memory.require(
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
        memory.require(
            self.device,
            f"the Gram matrix of {rows} samples, with room to factorise it,",
            {f"two {rows} x {rows} matrices": 2 * rows**2 * dtype.itemsize},
            "use fewer samples",
        )
        shares = [(block, block.gram_term(dtype)) for block in self.blocks if block]
        alone = [block for block, term in shares if term is None]
        terms = _fuse_biases([term for _, term in shares if term])
        repeating = self._repeating_inputs()
        shared = [term for term in terms if id(term.right) in repeating]
        rest = None
        if alone or shared:
            rest = torch.zeros(rows, rows, dtype=dtype, device=self.device)
            for block in alone:
                block.add_gram(rest)
            for term in shared:
                _add_with_repeated_inputs(rest, term, self.samples)
        terms = [term for term in terms if id(term.right) not in repeating]
        return Gram(rows, dtype, self.device, terms, rest)

    def _repeating_inputs(self) -> set[int]:
        """The ids of inputs that a sample's rows share, if wide enough to be worth using once."""
        if self.rows == self.samples:
            return set()
        blocks = [(self.blocks[layer.weight], layer.transposed) for layer in self.layers]
        sides = [b.left if flipped else b.right for b, flipped in blocks if isinstance(b, Factored)]
        return {id(side) for side in sides if side.shape[2] >= 96}


def _add_with_repeated_inputs(gram: Tensor, term: Term, samples: int) -> None:
    """Add a term whose right side is the same in all of a sample's rows."""
    outputs = len(gram) // samples
    inputs = term.right[::outputs, 0].to(gram.dtype)
    scales = (inputs @ inputs.T).add_(term.constant).repeat_interleave(outputs, 1)
    share = torch.empty_like(gram)
    add_terms(share, [plain_term(term.left[:, 0])], overwrite=True)
    by_sample = (samples, outputs, len(gram))
    for rows in row_ranges(samples, 2 * outputs * len(gram), gram):  # down the lower triangle
        tile = rows, slice(None), slice(rows.stop * outputs)
        gram.view(by_sample)[tile].addcmul_(share.view(by_sample)[tile], scales[:, None][tile])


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
