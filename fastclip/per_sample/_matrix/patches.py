"""A convolution as a linear layer on patches, which are cut from its input only when needed."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from operator import mul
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
        """A view of padded inputs as (rows, channels, *kernel, frames, *positions)."""
        kernel, steps, gaps, _, _ = self.window
        (rows, frames, channels, *space), (by_row, by_frame, by_channel, *by) = x.shape, x.stride()
        positions = [
            (length - gap * (size - 1) - 1) // step + 1
            for length, size, step, gap in zip(space, kernel, steps, gaps, strict=True)
        ]
        return x.as_strided(
            (rows, channels, *kernel, frames, *positions),
            (by_row, by_channel, *map(mul, by, gaps), by_frame, *map(mul, by, steps)),
        )

    def _cuts(self, ranges: Sequence[slice]) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For each range, gradients (rows x groups, outputs, T) and patches (.., T, width)."""
        margins, shape, index = self.window.margins, (-1, self.width, self.tokens), None
        for rows in ranges:
            grads, x = self.tensors() if rows == slice(None) else self.select(rows).tensors()
            x = F.pad(x, margins) if any(margins) else x
            if x.is_cpu and self.groups * self.width * self.tokens <= _MAX_INDEX:
                if index is None:
                    places = torch.arange(x[0].numel(), device=x.device).view_as(x[:1])
                    index = self._windows(places).reshape(shape).mT.flatten()
                patches = x.flatten(1).index_select(1, index).view(-1, self.tokens, self.width)
            else:
                patches = self._windows(x).reshape(shape).mT
            grads = grads if grads.shape[1] == 1 else grads.movedim(1, 2)
            yield rows, grads.reshape(-1, self.height // self.groups, self.tokens), patches

    def sides(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Output gradients and patches, (groups, rows, T, width)."""
        _, grads, patches = next(self._cuts([rows]))
        left, right = (x.unflatten(0, (-1, self.groups)).transpose(0, 1) for x in (grads, patches))
        return left.mT, right

    def _ranges(self) -> list[slice]:
        return row_ranges(self.count, self.tokens * self.width * self.groups, self.grads)

    def _pieces(self) -> Iterator[tuple[slice, Factored]]:
        return ((rows, Factored(grads.mT, x)) for rows, grads, x in self._cuts(self._ranges()))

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
        values, ranges = self.grads.new_empty(self.count, self.height * self.width), self._ranges()
        for rows, grads, patches in self._cuts(ranges if len(ranges) > 1 else [slice(None)]):
            out = (values[rows] if len(ranges) > 1 else values).view(*grads.shape[:2], self.width)
            if dtype == values.dtype:
                torch.bmm(grads, patches, out=out)
            else:
                out.copy_(grads.to(dtype) @ patches.to(dtype))
        return values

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
