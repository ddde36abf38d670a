"""Sums the rows of a sparse gradient that share an index: csrc/cuda/coalesce.cuh in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastclip._backends.batch import DTYPES
from fastclip._backends.memory import real_pairs
from fastclip._backends.runs import Runs

from . import launch
from .elements import narrow, widen

# A program holds this many float64 sums: four a thread, which are 16 bytes of a float32 row.
SUMS = tl.constexpr(1024)
_SIZES = ["rows", "capacity", "cells", "tile"]


@triton.jit
def begin_runs(
    starts: tl.tensor,
    distinct: tl.tensor,
    capacity: tl.tensor,
    runs: tl.tuple,
    chosen: tl.tensor,
) -> None:
    run, at, key = runs
    # Only indices out of range can make more runs than there is room for.
    tl.store(starts + run, at, chosen & (run <= capacity))
    tl.store(distinct + run, key, chosen & (run < capacity))


@triton.jit
def rows_at(
    values: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    first = tl.load(positions, chosen, 0) * width
    return widen(tl.load(values + first + columns, chosen & (columns < width), 0), DTYPE)


# Without `debug`, Triton leaves assertions out.
@triton.jit(debug=True, do_not_specialize=_SIZES)
def tiles_kernel(
    values: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    ranks: tl.tensor,
    distinct: tl.tensor,
    starts: tl.tensor,
    tiles: tl.tensor,
    rows: tl.int64,
    capacity: tl.int64,
    cells: tl.int64,
    tile: tl.int64,
    width: tl.int64,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes one tile. The last tile is never whole."""
    LINES: tl.constexpr = SUMS // COLUMNS
    last, count = tl.load(keys + rows - 1), tl.load(ranks + rows - 2) + 1
    in_range = (tl.load(keys) >= 0) & (last < cells)
    tl.device_assert(in_range, "a sparse gradient's index is out of range")
    begin = tl.program_id(0).to(tl.int64) * tile
    end, at = tl.minimum(begin + tile, rows + 1), begin
    while at < end:
        i = at + tl.arange(0, 256)
        begin_runs(starts, distinct, capacity, (i, rows, last), (i < end) & (i >= count))
        stored = (i < end) & (i < rows)
        key, later = tl.load(keys + i, stored, 0), stored & (i > 0)
        is_first = stored & ((i == 0) | (key != tl.load(keys + i - 1, later, 0)))
        begin_runs(starts, distinct, capacity, (tl.load(ranks + i - 1, later, 0), i, key), is_first)
        at += 256

    whole = end <= rows
    is_one_run = whole & (tl.load(keys + begin, whole, 0) == tl.load(keys + end - 1, whole, 0))
    first = tl.where(is_one_run, 0, width).to(tl.int64)
    while first < width:
        columns = tl.multiple_of(first, COLUMNS) + tl.arange(0, COLUMNS)
        sums, line = tl.zeros((LINES, COLUMNS), tl.float64), begin
        while line < end:
            lines = line + tl.arange(0, LINES)[:, None]
            sums += rows_at(values, positions + lines, lines < end, width, columns[None, :], DTYPE)
            line += LINES
        own = tiles + tl.program_id(0).to(tl.int64) * width
        tl.store(own + columns, tl.sum(sums, 0), columns < width)
        first += COLUMNS


@triton.jit(do_not_specialize=_SIZES)
def sums_kernel(
    values: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    capacity: tl.int64,
    tile: tl.int64,
    width: tl.int64,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes some columns of a few runs, and each turn adds a row or a tile to each."""
    LINES: tl.constexpr = SUMS // COLUMNS
    program, strips = tl.program_id(0).to(tl.int64), (width + COLUMNS - 1) // COLUMNS
    runs = program // strips * LINES + tl.arange(0, LINES)[:, None]
    columns = program % strips * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at = tl.load(starts + runs, runs < capacity, 0)
    end = tl.load(starts + runs + 1, runs < capacity, 0)
    # A run has some rows, then from the turn `head` its whole tiles, and from `tail` more rows.
    first_tile = (at + tile - 1) // tile
    head = tl.minimum(first_tile * tile, end) - at
    tail = head + (end - at - head) // tile
    skipped = (tail - head) * (tile - 1)
    turns = end - at - skipped
    sums = tl.zeros((LINES, COLUMNS), tl.float64)
    # Triton 3.6 would pass an address that the loop carried through shared memory at every turn.
    turn, most = tl.full((), 0, tl.int64), tl.max(turns)
    while turn < most:
        for _ in tl.static_range(4):  # No address depends on a row, so these loads overlap.
            whole = (head <= turn) & (turn < tail)
            own = tiles + (first_tile + turn - head) * width
            sums += tl.load(own + columns, whole & (columns < width), 0.0)
            row = positions + at + turn + tl.where(turn < tail, 0, skipped)
            sums += rows_at(values, row, (turn < turns) & ~whole, width, columns, DTYPE)
            turn += 1
    inside = (runs < capacity) & (columns < width)
    tl.store(out + runs * width + columns, narrow(sums, DTYPE), inside)


def _as_stored(rows: Tensor) -> Tensor:
    return rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else real_pairs(rows)


def sum_runs(values: Tensor, sums: Tensor, runs: Runs, distinct: Tensor) -> None:
    keys, positions, ranks, cells, tile = runs
    rows, capacity, dtype = len(keys), len(sums), DTYPES.index(values.dtype.to_real())
    values, sums = _as_stored(values), _as_stored(sums)
    width = values.numel() // rows
    columns = 4 if width <= 4 else 32
    starts = keys.new_empty(capacity + 1)
    tiles = keys.new_empty(rows // tile + 1, width, dtype=torch.float64)
    programs = -(-capacity // (SUMS.value // columns)) * -(-width // columns)
    with launch.on_device(values.device):
        options = launch.options()
        tiles_kernel[(len(tiles),)](
            values, keys, positions, ranks, distinct, starts, tiles, rows, capacity, cells, tile,
            width, dtype, columns, **options,
        )  # fmt: skip
        sums_kernel[(programs,)](
            values, positions, starts, tiles, sums, capacity, tile, width, dtype, columns, **options
        )
