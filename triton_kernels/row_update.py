"""An optimizer's step on one table whose gradient is sparse: csrc/cuda/row_update.cuh in Triton."""

import torch
import triton
import triton.language as tl

from fastclip._backends.batch import Request
from fastclip._backends.runs import SparseRows
from fastclip._native import C

from . import launch
from .decide import decide
from .elements import FLOAT32, item_size, pointer, working_type
from .header import HEADER_WORDS
from .reduce import counts_of
from .storage import BLOCK, CODED, in_blocks
from .table import EDGE, STEPS, parameters_of
from .update import addresses_of, pace_of, step
from .verdict import inverse_scale


@triton.jit
def seek(rows: tl.tuple, low: tl.tensor, length: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The first of the stored rows from ``low`` to ``low + length`` whose key is not below ``key``.
    ``length`` is a scalar."""
    keys, count = rows[0], rows[1]
    while length > 0:
        after = low + (length + 1) // 2
        below = (after <= count) & (tl.load(keys + after - 1, after <= count, 0) < key)
        low = tl.where(below, after, low)
        length //= 2
    return low


@triton.jit
def source_of(rows: tl.tuple, at: tl.tensor, key: tl.tensor, stored: tl.tensor) -> tl.tensor:
    """Each element's place in the gradient, or -1."""
    keys, count, width, _ = rows
    present = (stored < count) & (tl.load(keys + stored, stored < count, 0) == key)
    return tl.where(present, at + (stored - key) * width, -1)


@triton.jit
def in_rows(rows: tl.tuple, i: tl.tensor, per_row: tl.tensor, BLOCKS: tl.constexpr) -> tl.tuple:
    """The table's elements for the lanes ``i``, their sources, and which lanes have one. With
    ``BLOCKS``, a row gets each block that it reaches into, unless the row before has reached it."""
    keys, count, width, cells = rows
    row = i // per_row
    key = tl.load(keys + row, row < count, -1)
    before = tl.load(keys + row - 1, (row > 0) & (row < count), -1)
    inside = (key != before) & (key >= 0) & (key < cells)
    begin = tl.where(inside, key, 0) * width
    if BLOCKS:
        at = begin // BLOCK * BLOCK + i % per_row
        block, own = at // BLOCK * BLOCK, at // width
        inside &= (block >= (before + 1) * width) & (block < begin + width) & (own < cells)
        return at, source_of(rows, at, own, seek(rows, row, BLOCK // width + 1, own)), inside
    else:
        return begin + i % per_row, i, inside


# Without `debug`, Triton leaves assertions out.
@triton.jit(debug=True, do_not_specialize=["values", "count", "width", "cells", "per_row", "turns"])
def row_step_kernel(
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.int64,
    count: tl.int64,
    width: tl.int64,
    cells: tl.int64,
    per_row: tl.int64,
    turns: tl.int64,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    SQUARES: tl.constexpr,
    MOVES_ALL: tl.constexpr,
) -> None:
    """Each program takes ``turns`` times `EDGE` neighbouring lanes."""
    WORKING: tl.constexpr = working_type(KIND % 4)
    low, high = tl.load(keys, count > 0, 0), tl.load(keys + count - 1, count > 0, 0)
    tl.device_assert((low >= 0) & (high < cells), "a sparse gradient's index is out of range")
    limit, factor, skipped = decide(table)
    if skipped == 0:
        own = parameters_of(table)
        steps = tl.load(own + STEPS)
        if (steps != 0) & (tl.program_id(0) == 0):
            tl.store(pointer(steps, FLOAT32), tl.load(counts_of(table)) + 1.0)
        wide = pace_of(table, 0, (inverse_scale(table), limit, factor), RULE)
        numbers = [each.to(WORKING) for each in wide[3]]
        pace = (
            wide[0].to(WORKING), wide[1].to(WORKING), wide[2].to(WORKING), numbers, wide[4], wide[5]
        )  # fmt: skip
        weight = tl.load(table + HEADER_WORDS + 1)
        rows = keys, count, width, cells
        first = tl.program_id(0).to(tl.int64) * turns * EDGE
        stop = tl.minimum(first + turns * EDGE, cells * width if MOVES_ALL else count * per_row)
        if MOVES_ALL:
            stored = seek(rows, tl.zeros_like(first), count, first // width)
        while first < stop:
            lanes = first + in_blocks(tl.arange(0, EDGE))
            if MOVES_ALL:
                at, inside, key = lanes, lanes < stop, lanes // width
                last = seek(rows, stored, EDGE // width + 1, (first + EDGE - 1) // width)
                found = seek(rows, stored + tl.zeros_like(at), last - stored, key)
                source, stored = source_of(rows, at, key, found), last
                moves = inside
            else:
                at, source, inside = in_rows(rows, lanes, per_row, KIND // 16 == CODED)
                moves = source >= 0
            # `step` adds `at` to every address, and reads zeros from an address of 0.
            grad = tl.where(source >= 0, values + (source - at) * item_size(KIND % 4), 0)
            span = at, inside, moves, tl.max(tl.where(inside, at // BLOCK, -1), 1)
            step(addresses_of(grad, weight, own), span, pace, KIND, RULE, SQUARES, -EDGE)
            first += EDGE


class RowLauncher(launch.Launcher):
    def transform_rows(self, request: Request, rows: SparseRows) -> None:
        keys, values, cells, width, moves_all = rows
        (kind,), _, rule = self.kernels.kinds
        assert rule is not None
        per_row, block = width, BLOCK.value
        if kind // 16 == CODED.value and width % block:
            per_row = (width + 2 * block - 2) // block * block
        tiles = max(1, -(-(cells * width if moves_all else len(keys) * per_row) // EDGE.value))
        turns = -(-tiles // launch.PROGRAMS)

        norm = request.total_norm
        self._describe(request, 1, wide=norm is not None and norm.dtype == torch.float64)
        table = self.upload(self.words, self.device, self.counts)
        self.tensors.mark_written()
        if self.counts:
            self.kernels["reduce"](1, self.stream, table)
        row_step_kernel[(-(-tiles // turns),)](
            table, keys, values.data_ptr(), len(keys), width, cells, per_row, turns, kind, rule,
            launch.SQUARES[rule], moves_all, **launch.options(), sanitize_overflow=False,
        )  # fmt: skip


def transform_rows(tensors: C.TensorList, request: Request, rows: SparseRows) -> None:
    device = rows.keys.device
    with launch.on_device(device):
        RowLauncher(tensors, device, by_value=False).transform_rows(request, rows)
