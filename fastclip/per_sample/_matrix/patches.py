"""A convolution as a linear layer on patches, which are cut from its input only when needed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastclip.per_sample._matrix.blocks import Block, Factored, without_rows
from fastclip.per_sample._matrix.gram import SCRATCH, row_ranges

# Small images have no long runs to copy, and on the CPU an index gathers them three times faster.
_MAX_INDEX = 2**16


class Window(NamedTuple):
    """How a kernel moves over its input, with one number for each dimension of space."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    margins: tuple[int, ...]  # two numbers a dimension, as F.pad takes them
    groups: int


class Convolved(Block):
    """Gradients of a convolution's weight, as its inputs and its output gradients.

    With several groups it serves only ``sides`` and ``multiplied_out``.
    """

    def __init__(self, grads: Tensor, inputs: Tensor, window: Window) -> None:
        self.grads = grads  # (N, frames a sample, output channels, positions)
        self.inputs = inputs  # (N, frames a sample, input channels, *space)
        self.window, self.groups = window, window.groups
        self.count, frames, self.height, positions = grads.shape
        self.tokens = frames * positions
        self.width = inputs.shape[2] // window.groups * math.prod(window.kernel)
        self.form = f"factored: a convolution at {self.tokens} positions"

    def tensors(self) -> list[Tensor]:
        return [self.grads, self.inputs]

    def select(self, rows: slice) -> Convolved:
        return Convolved(self.grads[rows], self.inputs[rows], self.window)

    def _windows(self, x: Tensor) -> Tensor:
        """A view of padded inputs as (rows, groups, channels, *kernel, frames, *positions)."""
        dims = len(self.window.kernel)
        for dim, (size, step, gap) in enumerate(zip(*self.window[:3], strict=True), 3):
            x = x.unfold(dim, gap * (size - 1) + 1, step)[..., ::gap]
        x = x.permute(0, 2, *range(3 + dims, 3 + 2 * dims), 1, *range(3, 3 + dims))
        return x.unflatten(1, (self.groups, -1))

    def _cutter(self) -> Callable[[slice], tuple[Tensor, Tensor]]:
        """``sides``, with the work that all ranges of rows share done once."""
        margins, shape = self.window.margins, (self.groups, self.width, self.tokens)

        def padded(rows: slice) -> Tensor:
            return F.pad(self.inputs[rows], margins) if any(margins) else self.inputs[rows]

        index = None
        if self.inputs.is_cpu and math.prod(shape) <= _MAX_INDEX:
            like = padded(slice(1))
            places = torch.arange(like.numel(), device=like.device).view(like.shape)
            index = self._windows(places).reshape(shape).mT.flatten()

        def cut(rows: slice) -> tuple[Tensor, Tensor]:
            x = padded(rows)
            if index is None:
                patches = self._windows(x).reshape(len(x), *shape).mT
            else:
                patches = x.flatten(1).index_select(1, index).view(len(x), shape[0], -1, shape[1])
            grads = self.grads[rows].movedim(1, 2).reshape(len(x), self.groups, -1, self.tokens)
            return grads.transpose(0, 1).mT, patches.transpose(0, 1)

        return cut

    def sides(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Output gradients and patches, (groups, rows, T, width)."""
        return self._cutter()(rows)

    def _slabs(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        cut = self._cutter()
        for rows in row_ranges(self.count, self.tokens * self.width * self.groups, self.grads):
            yield rows, *cut(rows)

    def _pieces(self) -> Iterator[tuple[slice, Factored]]:
        return ((rows, Factored(grads[0], patches[0])) for rows, grads, patches in self._slabs())

    def matvec(self, vector: Tensor) -> Tensor:
        return torch.cat([piece.matvec(vector) for _, piece in self._pieces()])

    def rmatvec(self, weights: Tensor) -> Tensor:
        shares = (piece.rmatvec(weights[rows]) for rows, piece in self._pieces())
        return functools.reduce(Tensor.add_, shares)

    def masked_rmatvec(self, weights: Tensor, dropped: Tensor) -> Tensor:
        grads, inputs = (without_rows(tensor, dropped) for tensor in self.tensors())
        return Convolved(grads, inputs, self.window).rmatvec(weights)

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([piece.squared_norms(dtype) for _, piece in self._pieces()])

    def diag(self, dtype: torch.dtype) -> Tensor:
        return functools.reduce(Tensor.add_, (piece.diag(dtype) for _, piece in self._pieces()))

    def add_dense(self, out: Tensor) -> None:
        for rows, piece in self._pieces():
            piece.add_dense(out[rows])

    def multiplied_out(self, dtype: torch.dtype) -> Tensor:
        """The gradients, (N, size), with their products taken in ``dtype``."""
        values = self.grads.new_empty(
            self.count, self.groups, self.height // self.groups, self.width
        )
        for rows, grads, patches in self._slabs():
            left, right = grads.transpose(0, 1).mT.to(dtype), patches.transpose(0, 1).to(dtype)
            if dtype == values.dtype:
                torch.matmul(left, right, out=values[rows])
            else:
                values[rows] = left @ right
        return values.flatten(1)

    def add_gram(self, gram: Tensor) -> None:
        channels = self.inputs.shape[2]
        size = self.count * self.tokens * self.width // channels
        for some in row_ranges(channels, min(size // 2, SCRATCH // 32), self.grads):
            part = Convolved(self.grads, self.inputs[:, :, some], self.window)
            grads, patches = part.sides(slice(None))
            Factored(grads[0], patches[0]).add_gram(gram)


Factors = Factored | Convolved


def joined_sides(uses: Sequence[Factors], rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
    """The ``sides`` of several uses of a weight, with all their tokens in a row."""
    if len(uses) == 1:
        return uses[0].sides(rows)
    lefts, rights = zip(*(use.sides(rows) for use in uses), strict=True)
    return torch.cat(lefts, 2), torch.cat(rights, 2)


def as_products(uses: Sequence[Factors]) -> Factored:
    """Ungrouped uses of a weight as one block, with any patches cut."""
    if len(uses) == 1 and isinstance(uses[0], Factored):
        return uses[0]
    left, right = joined_sides(uses)
    return Factored(left[0].contiguous(), right[0].contiguous())
