"""One H from several that each hold some of its rows: chunks, branches, outputs, or ``cat``."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from fastclip.per_sample._matrix import memory
from fastclip.per_sample._matrix.blocks import Block, Factored, Lookups, Stored
from fastclip.per_sample._matrix.forms import (
    BIAS,
    MANY_USES,
    factor_size,
    real_shape,
    worth_factoring,
)
from fastclip.per_sample._matrix.matrix import LinearLayer, Matrix
from fastclip.per_sample._matrix.patches import Convolved, Factors, as_products
from fastclip.per_sample._matrix.precision import working

Rows = slice | Tensor


def _put(whole: Tensor | None, count: int, rows: Rows, piece: Tensor) -> Tensor:
    """Write ``piece`` into ``rows``. Zeros fill other rows, and the end of shorter ones."""
    if whole is None or whole.shape[1] < piece.shape[1]:
        shorter, whole = whole, piece.new_zeros(count, *piece.shape[1:])
        if shorter is not None:
            whole[:, : shorter.shape[1]] = shorter
    whole[rows, : piece.shape[1]] = piece
    return whole


def _layout(block: Convolved) -> object:
    return block.window, block.grads.shape[2:], block.inputs.shape[2:]


class _BlockJoiner:
    """Gathers one parameter's blocks in place, so that no row is held twice."""

    def __init__(self, count: int, shape: torch.Size) -> None:
        self._count, self._shape = count, shape
        self._stored: Stored | None = None
        self._factors: Factors | None = None
        self._entries: list[tuple[Tensor, Tensor, Tensor]] = []
        self.layers: list[LinearLayer | None] = []  # of each block that was added

    def add(self, block: Block, rows: Rows, layer: LinearLayer | None) -> None:
        # A factored layer's pieces are the blocks themselves, which are gathered here anyway.
        self.layers.append(
            layer if layer is None or isinstance(block, Stored) else layer._replace(pieces=())
        )
        if isinstance(block, Stored):
            past = self._stored
            form = past.form if past and block.form == BIAS else block.form
            values = _put(past.values if past else None, self._count, rows, block.values)
            self._stored = Stored(values, form)
        if isinstance(block, Factors):
            self._add_factors(block, rows)
        lookups = block.lookups if isinstance(block, Factored) else block
        if isinstance(lookups, Lookups):
            if isinstance(rows, slice):
                samples = rows.start + (rows.step or 1) * lookups.samples
            else:
                samples = rows.to(lookups.samples.device)[lookups.samples]
            self._entries.append((samples, lookups.rows, lookups.values))

    def _add_factors(self, block: Factors, rows: Rows) -> None:
        past = self._factors
        if isinstance(block, Convolved) and (
            past is None or (isinstance(past, Convolved) and _layout(past) == _layout(block))
        ):
            grads = _put(past.grads if past else None, self._count, rows, block.grads)
            inputs = _put(past.inputs if past else None, self._count, rows, block.inputs)
            self._factors = Convolved(grads, inputs, block.window)
            return
        cut, block = as_products([past]) if past else None, as_products([block])
        left = _put(cut.left if cut else None, self._count, rows, block.left)
        right = _put(cut.right if cut else None, self._count, rows, block.right)
        self._factors = Factored(left, right)

    def finish(self, name: str) -> tuple[Block | None, LinearLayer | None]:
        factors, stored, lookups = self._factors, self._stored, None
        if self._entries:
            samples, rows, values = map(torch.cat, zip(*self._entries, strict=True))
            lookups = Lookups(self._count, self._shape[0], samples, rows, values)
        block: Block | None = factors or lookups
        if isinstance(factors, Factored):
            block = Factored(factors.left, factors.right, lookups)
        held = factor_size(factors.tokens, self._shape) if factors else 0
        if (
            stored is None
            and factors
            and not worth_factoring(held, self._shape, self._count, factors.tensors()[0].device)
        ):
            like, size = factors.tensors()[0], self._shape.numel()
            memory.require_stored(like.device, self._count, 0, {name: size * like.itemsize})
            stored = Stored(like.new_zeros(self._count, size), MANY_USES)
        if stored and block:
            values = stored.values
            dtype = working(values.dtype, values.device)
            total = values.to(dtype)
            block.add_dense(total)
            stored = Stored(total.to(values.dtype), stored.form)
        return stored or block, self._layer()

    def _layer(self) -> LinearLayer | None:
        layers = [layer for layer in self.layers if layer is not None]
        if not layers or len(layers) < len(self.layers):
            return None
        pieces = [piece for layer in layers for piece in layer.pieces]
        if self._factors is not None:
            pieces.append([self._factors])
        first = layers[0]
        if any(layer.transposed != first.transposed for layer in layers):
            return None
        same = all(layer.bias == first.bias for layer in layers)
        return first._replace(bias=first.bias if same else None, pieces=pieces)


class Joiner:
    """Builds an H of ``samples`` samples and ``rows`` rows from matrices of the same parameters."""

    def __init__(self, samples: int, rows: int) -> None:
        self._samples, self._rows = samples, rows
        self._first: Matrix | None = None
        self._joiners: list[_BlockJoiner] = []
        self._dense: set[int] = set()
        self._dropped: set[int] = set()

    def add(self, matrix: Matrix, rows: Rows) -> None:
        if matrix.rows == self._rows and isinstance(rows, slice):
            self._first = matrix
            return
        if not self._joiners:
            self._first = dataclasses.replace(matrix, blocks=(), layers=())
            self._joiners = [_BlockJoiner(self._rows, real_shape(p)) for p in matrix.parameters]
        layers = {layer.weight: layer for layer in matrix.layers}
        for position, block in enumerate(matrix.blocks):
            if block is not None:
                self._joiners[position].add(block, rows, layers.get(position))
                if position not in matrix.sparse:
                    self._dense.add(position)
        self._dropped.update(matrix.dropped)

    def finish(self) -> Matrix:
        assert self._first is not None
        if not self._joiners:
            return self._first
        uses = [len(joiner.layers) for joiner in self._joiners]
        blocks, layers = [], []
        for name in self._first.names:
            block, layer = self._joiners.pop(0).finish(name)
            blocks.append(block)
            if layer is not None:
                paired = layer.bias is not None and uses[layer.bias] == uses[layer.weight]
                layers.append(layer if paired else layer._replace(bias=None))
        for layer in layers:  # a bias that is its weight's factor shares its Gram product
            block = blocks[layer.weight]
            if layer.bias is not None and isinstance(block, Factored) and block.tokens == 1:
                grads = block.right if layer.transposed else block.left
                blocks[layer.bias] = Stored(grads[:, 0], BIAS)
        return dataclasses.replace(
            self._first,
            samples=self._samples,
            rows=self._rows,
            blocks=blocks,
            layers=layers,
            dropped=sorted(self._dropped),
            known_squared_norms=None,
            sparse={at for at, block in enumerate(blocks) if block and at not in self._dense},
        )


def concatenate(matrices: Sequence[Matrix]) -> Matrix:
    joiner, start = Joiner(sum(m.samples for m in matrices), sum(m.rows for m in matrices)), 0
    for matrix in matrices:
        joiner.add(matrix, slice(start, start + matrix.rows))
        start += matrix.rows
    joined = joiner.finish()
    joined.replicated_by = next(filter(None, (each.replicated_by for each in matrices)), None)
    return joined
