"""How the ranks' norms become one: csrc/ranks.h in Triton. One program takes a shard a thread."""

from math import inf

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastclip._backends import ranks
from fastclip._backends.batch import Grid

from . import launch
from .table import THREADS

COLUMNS = tl.constexpr(ranks.COLUMNS)
DIMS = tl.constexpr(ranks.KERNEL_DIMS)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def add(a: tl.tensor, b: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return larger(a, b) if LARGEST else a + b


@triton.jit
def add_threads(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    if LARGEST:  # `tl.max` drops NaN.
        return tl.max(tl.where(x == x, x, 0.0), 0) + tl.sum(tl.where(x == x, 0.0, x), 0)
    else:
        return tl.sum(x, 0)


@triton.jit
def ranks_along(sizes: tl.tuple, dims: tl.tensor) -> tl.tensor:
    count = tl.full((), 1, tl.int32)
    for dim in tl.static_range(DIMS):
        count *= tl.where((dims >> dim & 1) != 0, sizes[dim], 1)
    return count


@triton.jit
def rank_of(sizes: tl.tuple, sharded: tl.tensor, shard: tl.tensor, replica: tl.tensor) -> tl.tensor:
    rank, stride = tl.zeros((THREADS,), tl.int32), tl.full((), 1, tl.int32)
    for dim in tl.static_range(DIMS):
        splits = (sharded >> dim & 1) != 0
        rank += tl.where(splits, shard, replica) % sizes[dim] * stride
        shard //= tl.where(splits, sizes[dim], 1)
        replica //= tl.where(splits, 1, sizes[dim])
        stride *= sizes[dim]
    return rank.to(tl.int64)


@triton.jit
def shards_of(
    column: tl.tensor, rows: tl.tensor, sizes: tl.tuple, sharded: tl.tensor, shard: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Shards of a row, from their replicas. ``column`` points at the first rank's row."""
    inside, partial = shard < ranks_along(sizes, sharded), tl.load(column + 3)
    raw = tl.zeros((THREADS,), tl.float64)
    clamped, high, conflict = raw, raw, raw != 0
    least = tl.full((THREADS,), float("inf"), tl.float64)
    low = least
    replica, replicas = tl.full((), 0, tl.int32), ranks_along(sizes, sharded ^ -1)
    while replica < replicas:
        at = column + rank_of(sizes, sharded, shard, replica) * rows * COLUMNS
        own, missing = tl.load(at, inside, 0.0), tl.load(at + 2, inside, 0.0)
        raw, clamped = larger(raw, own), larger(clamped, tl.load(at + 1, inside, 0.0))
        conflict |= (missing != missing) | (inside & (tl.load(at + 3, inside, 0.0) != partial))
        least = tl.where(missing < least, missing, least)
        low = tl.where((own != 0) & (missing < low), missing, low)
        high = tl.where((own != 0) & (missing > high), missing, high)
        replica += 1
    conflict |= (least > 0) & (low < high)
    missing = tl.where(least > 0, larger(high, least), 0.0)
    return raw, clamped, tl.where(conflict, float("nan"), missing)


@triton.jit
def store_row(
    at: tl.tensor, raw: tl.tensor, clamped: tl.tensor, missing: tl.tensor, SQUARES: tl.constexpr
) -> tl.tensor:
    if SQUARES:
        raw, clamped = tl.sqrt(raw), tl.sqrt(clamped)
    tl.store(at, raw)
    tl.store(at + 1, clamped)
    tl.store(at + 2, missing)
    tl.store(at + 3, 0.0)
    return raw


# Without `debug`, Triton leaves assertions out.
@triton.jit(
    debug=True, do_not_specialize=["a", "b", "c", "d", "rows", "sharded_rows", "asserts"]
)  # fmt: skip
def ranks_kernel(
    tables: tl.tensor,
    a: tl.int32,
    b: tl.int32,
    c: tl.int32,
    d: tl.int32,
    rows: tl.int32,
    sharded_rows: tl.int32,
    joined: tl.tensor,
    norm: tl.tensor,
    asserts: tl.int32,
    SQUARES: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    sizes = (a, b, c, d)
    total_raw = tl.full((), 0.0, tl.float64)
    total_clamped, total_missing, row = total_raw, total_raw, tl.full((), 0, tl.int32)
    while row < rows:
        sharded = tl.where(row < sharded_rows, row + 1, 0)
        raw = tl.full((), 0.0, tl.float64)
        clamped, missing, first = raw, raw, tl.full((), 0, tl.int32)
        while first < ranks_along(sizes, sharded):
            shard = first + tl.arange(0, THREADS)
            x, y, lacks = shards_of(tables + row * COLUMNS, rows, sizes, sharded, shard)
            raw = add(raw, add_threads(x * x if SQUARES else x, LARGEST), LARGEST)
            clamped = add(clamped, add_threads(y * y if SQUARES else y, LARGEST), LARGEST)
            missing += tl.sum(lacks, 0)
            first += THREADS
        store_row(joined + row * COLUMNS, raw, clamped, missing, SQUARES)
        total_raw = add(total_raw, raw, LARGEST)
        total_clamped = add(total_clamped, clamped, LARGEST)
        total_missing += missing
        row += 1
    total = store_row(joined + rows * COLUMNS, total_raw, total_clamped, total_missing, SQUARES)
    tl.store(norm, total.to(tl.float32))
    agreed = (asserts == 0) | (total_missing >= 0)
    tl.device_assert(agreed, "the ranks disagree on which gradients are None")


def join(tables: Tensor, grid: Grid, asserts: bool) -> tuple[Tensor, Tensor]:
    joined = tables.new_empty(grid.rows + 1, ranks.COLUMNS)
    norm = tables.new_empty((), dtype=torch.float32)
    sizes = grid.sizes + (1,) * (ranks.KERNEL_DIMS - len(grid.sizes))
    arguments = tables, *sizes, grid.rows, grid.sharded_rows, joined, norm, int(asserts)
    with launch.on_device(tables.device):
        ranks_kernel[(1,)](*arguments, grid.order == 2, grid.order == inf, **launch.options())
    return joined, norm
