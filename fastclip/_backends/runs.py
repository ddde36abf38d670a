"""Summing a sparse gradient's repeated rows without learning how many are distinct.

The sums come first, in the order of their indices. The rest is padding: zeros, under the last
index. There are no more rows than the table has, so padding never stands for a zero that the dense
gradient lacks. The indices [7, 2, 7] of a table of 10 become [2, 7, 7], and the last row is zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastclip._backends.batch import widest

OUT_OF_RANGE = "a sparse gradient's index is out of range"


class Runs(NamedTuple):
    """Two or more rows, sorted by index. The binding reads the fields by position."""

    keys: Tensor
    """The flattened indices."""
    positions: Tensor
    """Where each one's row is stored."""
    ranks: Tensor
    """For each but the first, how many distinct indices are smaller."""
    cells: int
    """The number of rows in the table."""
    tile: int
    """A power of two. Kernels add up a long run in pieces of this length, and then the pieces."""

    @staticmethod
    def of(flat: Tensor, cells: int) -> "Runs":
        keys, positions = flat.sort(stable=True)
        # Near the root of the length, so that neither loop is long.
        tile = max(32, 1 << len(flat).bit_length() // 2 - 1)
        return Runs(keys, positions, (keys[1:] != keys[:-1]).cumsum(0), cells, tile)

    @property
    def capacity(self) -> int:
        return min(len(self.keys), self.cells)


class SparseRows(NamedTuple):
    """A summed gradient, for the update kernels. The binding reads the fields by position."""

    keys: Tensor
    """The flattened indices, in order. One that repeats the one before it is padding."""
    values: Tensor
    """Contiguous, and of the weight's dtype."""
    cells: int
    width: int
    moves_all: bool
    """Whether the other rows move too, on a gradient of zero. That is only for SGD."""


def sum_in_torch(runs: Runs, values: Tensor) -> tuple[Tensor, Tensor]:
    """csrc/cuda/coalesce.cuh in torch's operations. Gives the indices and the sums."""
    keys, ranks = runs.keys, torch.nn.functional.pad(runs.ranks, (1, 0))
    torch._assert_async((keys[0] >= 0) & (keys[-1] < runs.cells), OUT_OF_RANGE)
    # In the values' own dtype, long runs of duplicates would lose every digit.
    wide = torch.promote_types(values.dtype, widest(values.device))
    sums = values.new_zeros(runs.capacity, *values.shape[1:], dtype=wide)
    sums.index_put_((ranks,), values[runs.positions].to(wide), accumulate=True)
    distinct = keys[-1:].repeat(runs.capacity).scatter_(0, ranks, keys)
    return distinct, sums.to(values.dtype)
