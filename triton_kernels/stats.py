"""Per-tensor statistics in two launches.

A program leaves a partial row for each tensor that it meets, at row ``program + entry``: as both
only rise along the chunks, no two share a row. Then one program a tensor joins its rows.
"""

import triton
import triton.language as tl

from .elements import FLOAT64, INF, pointer, widen, working_type
from .header import NORMS, SHARE, workspace_of
from .reduce import L2, fold
from .table import (
    CHUNK,
    EDGE,
    MAX_PROGRAMS,
    THREADS,
    by_thread,
    edge,
    head_of,
    own_chunks,
    partition,
    read_entry,
    starts_of,
    whole_chunk,
)
from .verdict import is_finite

# Sum of squares, min, max, zeros, non-finite elements.
FIELDS = tl.constexpr(5)


@triton.jit
def include(stats: tl.tuple, x: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, ...]:
    """Adds a chunk that is padded with zeros to each thread's statistics."""
    squares, low, high, zeros, nonfinite = stats
    return (
        squares + fold(x, L2),
        tl.minimum(low, tl.min(tl.min(tl.where(inside, x, INF), 2), 0)),
        tl.maximum(high, tl.max(tl.max(tl.where(inside, x, -INF), 2), 0)),
        zeros + tl.sum(tl.sum(((x == 0.0) & inside).to(tl.int32), 2), 0),
        nonfinite + tl.sum(tl.sum(tl.where(is_finite(x), 0, 1), 2), 0),
    )


@triton.jit
def store_row(row: tl.tensor, stats: tl.tuple) -> None:
    squares, low, high, zeros, nonfinite = stats
    total = tl.sum(squares, 0)
    tl.store(row, total)
    # `tl.min` and `tl.max` drop NaN, but the sum of squares is NaN exactly when an element is.
    tl.store(row + 1, tl.where(total == total, tl.min(low, 0).to(tl.float64), total))
    tl.store(row + 2, tl.where(total == total, tl.max(high, 0).to(tl.float64), total))
    tl.store(row + 3, tl.sum(zeros.to(tl.float64), 0))
    tl.store(row + 4, tl.sum(nonfinite.to(tl.float64), 0))


@triton.jit
def survey_chunks(
    row: tl.tensor,
    src: tl.tensor,
    numel: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    SRC: tl.constexpr,
) -> None:
    stats = (
        tl.full((THREADS,), 0.0, tl.float64),
        tl.full((THREADS,), INF, working_type(SRC)),
        tl.full((THREADS,), -INF, working_type(SRC)),
        tl.full((THREADS,), 0, tl.int32),
        tl.full((THREADS,), 0, tl.int32),
    )
    at, middle, end, edge_at = partition(head_of(src, SRC), numel, first, last, True)
    while at < middle:
        x = widen(by_thread(tl.load(whole_chunk(src, at, SRC, SRC))), SRC)
        stats = include(stats, x, tl.full((), 1, tl.int1))
        at += CHUNK
    while edge_at < end:
        pointers, inside = edge(src, edge_at, end, SRC)
        x = widen(tl.load(pointers, inside, 0), SRC)
        stats = include(stats, x, inside)
        edge_at = tl.maximum(edge_at + EDGE, middle)
    store_row(row, stats)


@triton.jit
def survey_kernel(table: tl.tensor, DTYPES: tl.constexpr) -> None:
    partials = workspace_of(table)
    entry, chunk, stop = own_chunks(table)
    while chunk < stop:
        src, _dst, numel, kind, first, last = read_entry(table, entry, chunk, stop)
        row = partials + (entry + tl.program_id(0)) * FIELDS
        for i in tl.static_range(len(DTYPES)):
            if ((kind >> 2) & 3 == DTYPES[i]) & (first < last):
                survey_chunks(row, src, numel, first, last, DTYPES[i])
        chunk += last - first
        entry += 1


@triton.jit
def stats_kernel(table: tl.tensor) -> None:
    entry, share = tl.program_id(0).to(tl.int64), tl.load(table + SHARE)
    starts = starts_of(table) + entry
    start, end = tl.load(starts), tl.load(starts + 1)
    program = start // share + tl.arange(0, MAX_PROGRAMS)
    met = tl.maximum(program * share, start) < end
    rows = workspace_of(table) + (entry + program) * FIELDS
    stats = (
        tl.load(rows, met, 0.0),
        tl.load(rows + 1, met, INF),
        tl.load(rows + 2, met, -INF),
        tl.load(rows + 3, met, 0.0),
        tl.load(rows + 4, met, 0.0),
    )
    store_row(pointer(tl.load(table + NORMS), FLOAT64) + entry * FIELDS, stats)
