"""How the ranks' norms become one: csrc/ranks.h in torch's operations, for any order.

Each rank sends a table. A row stands for the gradients that are spread over the ranks in one way,
and has four columns:

- ``raw`` and ``clamped``: the norms of this rank's shards of them, as `Batch.reduce` gives them.
- ``missing``: a fingerprint of those that are None here, and zero if there are none. In a result
  it is NaN if the ranks conflict, so that the norm cannot be known.
- ``partial``: a fingerprint of those that are terms of a sum. It must be the same on all ranks.
"""

from math import inf, nan, prod

import torch
from torch import Tensor

from fastclip._backends.batch import Grid, empty_norm, join_norms

COLUMNS, MISSING, PARTIAL = 4, 2, 3
KERNEL_DIMS = 4
"""The most dimensions of a grid that the kernels take."""


def _agreed(replicas: Tensor, order: float) -> Tensor:
    """Rows from their replicas along dimension 0.

    The extreme norm is right if a replica lacks nothing, or if all that have anything lack the
    same gradients.
    """
    norms = replicas[..., :MISSING].amin(0) if order < 0 else replicas[..., :MISSING].amax(0)
    missing, counts = replicas[..., MISSING], replicas[..., 0] != empty_norm(order)
    least = missing.amin(0)
    low, high = missing.where(counts, inf).amin(0), missing.where(counts, least).amax(0)
    missing = torch.where(least > 0, torch.where(low < high, nan, high), least)
    return torch.cat([norms, missing.unsqueeze(-1)], -1)


def _added(parts: Tensor, order: float) -> Tensor:
    """Rows from their disjoint parts along dimension 0."""
    return torch.cat([join_norms(parts[..., :MISSING], order), parts[..., MISSING:].sum(0)], -1)


def join_in_torch(tables: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """A table of each row over all the ranks and then their total; and its raw norm in float32."""
    sizes, rows, sharded_rows, order = grid
    tables = tables.view(-1, rows, COLUMNS)
    pieces = []
    for row in range(sharded_rows):
        # Axis 0 of the view is the grid's last dimension.
        splits = [(row + 1) >> dim & 1 for dim in reversed(range(len(sizes)))]
        axes = sorted(range(len(sizes)), key=lambda axis: splits[axis])
        shards = prod([size for size, split in zip(sizes[::-1], splits, strict=True) if split])
        own = tables[:, row].view(*sizes[::-1], COLUMNS).permute(*axes, -1)
        pieces.append(_added(_agreed(own.reshape(-1, shards, 1, COLUMNS), order), order))
    joined = torch.cat([*pieces, _agreed(tables[:, sharded_rows:], order)])
    partial = tables[..., PARTIAL]
    joined[:, MISSING] = joined[:, MISSING].where((partial == partial[0]).all(0), nan)
    joined = torch.cat([joined, _added(joined, order).unsqueeze(0)])
    return torch.nn.functional.pad(joined, (0, 1)), joined[-1, 0].to(torch.float32, copy=True)
