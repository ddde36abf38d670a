"""H as a row of blocks: the interface on which ``Jacobian``, ``rat`` and ``natural`` are built."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastclip.per_sample._matrix import memory
from fastclip.per_sample._matrix.blocks import Block, Factored, Stored, without_rows
from fastclip.per_sample._matrix.gram import SCRATCH, Gram, Term, add_terms, plain_term, row_ranges
from fastclip.per_sample._matrix.patches import Factors, joined_sides
from fastclip.per_sample._matrix.precision import may_look, working

# The pieces own their memory, as gradients should. torch's stub says that it returns None.
_split_apart: Callable[..., Any] = torch.split_with_sizes_copy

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


class _SingleUse(NamedTuple):
    """A linear layer that each row uses once, taken whole: its bias has the same gradients."""

    layer: LinearLayer
    grads: Tensor  # (rows, 1, outputs)
    inputs: Tensor  # (rows, 1, inputs)

    def products(self, pieces: Sequence[Tensor]) -> Tensor:
        """The terms of each row's product with the vector that was cut into ``pieces``."""
        (weight, bias, transposed, _), grads, inputs = self
        shape = grads.shape[2], inputs.shape[2]
        matrix = pieces[weight].view(*shape[::-1]).T if transposed else pieces[weight].view(*shape)
        added = None if bias is None else pieces[bias]
        return F.linear(inputs.to(dtype=matrix.dtype), matrix, added).mul_(grads)

    def add_sums(self, sums: list[Tensor | None], weights: Tensor, dropped: Tensor | None) -> None:
        """``weights`` and ``dropped`` are columns."""
        (weight, bias, transposed, _), grads, inputs = self
        grads, inputs = grads.squeeze(1) * weights, inputs.squeeze(1)
        if dropped is not None:
            grads, inputs = grads.masked_fill_(dropped, 0), without_rows(inputs, dropped)
        inputs = inputs.to(dtype=grads.dtype)
        sums[weight] = inputs.t().mm(grads) if transposed else grads.t().mm(inputs)
        if bias is not None:
            sums[bias] = grads.sum(0)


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
    replicated_by: str | None = None  # a wrapper that would have averaged the gradients

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def working(self) -> torch.dtype:
        return working(self.dtype, self.device)

    def remember_squared_norms(self, squared_norms: Tensor) -> None:
        """Spare a later weighted sum from measuring the rows again."""
        if may_look(squared_norms):  # Nothing else reads them, and a trace's would be fake.
            self.known_squared_norms = squared_norms

    def _parts(self) -> tuple[list[_SingleUse], list[tuple[list[int], Block]]]:
        """The layers that are used once, and the other blocks with their parameters' positions."""
        layers, others = [], list(self.blocks)
        for layer in self.layers:
            if type(block := others[layer.weight]) is Factored and block.tokens == 1:
                sides = (block.right, block.left) if layer.transposed else (block.left, block.right)
                layers.append(_SingleUse(layer, *sides))
                others[layer.weight] = others[
                    layer.weight if layer.bias is None else layer.bias
                ] = None
        # Stored blocks go side by side if the copy costs less than their separate operations.
        stored = {at: block.values for at, block in enumerate(others) if type(block) is Stored}
        size = self.rows * sum(self.sizes[at] for at in stored)
        if len(stored) < 2 or size > (SCRATCH // 32 if self.device.type == "cpu" else 8 * SCRATCH):
            stored = {}
        parts = [([at], block) for at, block in enumerate(others) if block and at not in stored]
        if stored:
            parts.append(([*stored], Stored(torch.cat([*stored.values()], 1), "stored")))
        return layers, parts

    def _flat(self, pieces: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        return torch.cat([
            torch.zeros(size, dtype=dtype, device=self.device) if piece is None else piece.flatten()
            for size, piece in zip(self.sizes, pieces, strict=True)
        ])  # fmt: skip

    def matvec(self, vector: Tensor) -> Tensor:
        pieces, (layers, others) = vector.contiguous().split_with_sizes(self.sizes), self._parts()
        shares = [layer.products(pieces).sum((1, 2)) for layer in layers]
        for positions, block in others:
            own = [pieces[at] for at in positions]
            shares.append(block.matvec(own[0] if len(own) == 1 else torch.cat(own)))
        return shares[0] if len(shares) == 1 else torch.stack(shares).sum(0)

    def sums(self, weights: Tensor, *, masks: bool) -> list[Tensor | None]:
        """Each parameter's share of ``H.T @ weights``, contiguous and of any shape.

        With ``masks``, a row of weight zero adds nothing even if it is not finite.
        """
        weights, (layers, others) = weights.contiguous(), self._parts()
        column = weights.unsqueeze(1)
        dropped = column.logical_not() if masks else None
        sums: list[Tensor | None] = [None] * len(self.blocks)
        for layer in layers:
            layer.add_sums(sums, column, dropped)
        for positions, block in others:
            total = (
                block.rmatvec(weights)
                if dropped is None
                else block.masked_rmatvec(weights, dropped)
            )
            sizes = [self.sizes[at] for at in positions]
            shares = [total] if len(sizes) == 1 else _split_apart(total, sizes)
            for at, share in zip(positions, shares, strict=True):
                sums[at] = share
        return sums

    def rmatvec(self, weights: Tensor) -> Tensor:
        return self._flat(self.sums(weights, masks=False), weights.dtype)

    def diag(self, dtype: torch.dtype) -> Tensor:
        return self._flat([block.diag(dtype) if block else None for block in self.blocks], dtype)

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
        terms: list[Term] = []
        shared: list[Term] = []
        (layers, others), alone = self._parts(), []
        for layer, grads, inputs in layers:
            # A sample's rows share their inputs, and wide ones are worth multiplying only once.
            repeats = rows != self.samples and inputs.shape[2] >= 96
            (shared if repeats else terms).append(
                Term(grads, inputs, float(layer.bias is not None))
            )
        for _, block in others:
            if isinstance(block, Stored) and (term := block.gram_term(dtype)):
                terms.append(term)
            else:
                alone.append(block)
        rest = None
        if alone or shared:
            rest = torch.zeros(rows, rows, dtype=dtype, device=self.device)
            for block in alone:
                block.add_gram(rest)
            for term in shared:
                _add_with_repeated_inputs(rest, term, self.samples)
        return Gram(rows, dtype, self.device, terms, rest)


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
