"""The first launch of a norm: each program leaves a float64 partial, before and after the clamp.

Nothing is atomic and every sum has a fixed order, so the bits repeat.
"""

import triton
import triton.language as tl

from .elements import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INF,
    pointer,
    rounded,
    widen,
    working_type,
)
from .header import CLIP_VALUE, ORDER, PARAMETERS, PARTIALS, number, workspace_of
from .table import (
    CHUNK,
    EDGE,
    PARAMETER_WORDS,
    STEPS,
    THREADS,
    by_thread,
    edge,
    head_of,
    own_chunks,
    parameters_of,
    partition,
    read_entry,
    whole_chunk,
)
from .verdict import inverse_scale

# The codes of csrc/entry.h.
L1 = tl.constexpr(0)
L2 = tl.constexpr(1)
LARGEST = tl.constexpr(2)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the magnitudes, with NaN on top. `tl.max` of floats drops NaN."""
    if x.dtype == tl.float64:
        return x.to(tl.int64, bitcast=True) & 0x7FFF_FFFF_FFFF_FFFF
    else:
        return x.to(tl.int32, bitcast=True) & 0x7FFF_FFFF


@triton.jit
def fold(x: tl.tensor, order: tl.tensor) -> tl.tensor:
    """Each thread's sum of magnitudes or of squares, or its largest magnitude, in float64."""
    bits = magnitude_bits(x)
    size = bits.to(x.dtype, bitcast=True)
    largest = tl.max(tl.max(bits, 2), 0).to(x.dtype, bitcast=True)
    if x.dtype == tl.float64:
        # Choosing for each element would spill registers under Triton 3.6.
        squares, sizes = tl.sum(tl.sum(size * size, 2), 0), tl.sum(tl.sum(size, 2), 0)
        total = tl.where(order == L2, squares, sizes)
    else:
        # Most GPUs are too slow at float64 to use it for every element. A thread whose squares
        # might leave float32's range shifts them back by a power of two, which is exact.
        huge, tiny = largest > 2.0**50, largest < 2.0**-50
        size *= tl.where(huge, 2.0**-100, tl.where(tiny, 2.0**100, 1.0))[None, :, None]
        back = tl.where(huge, 2.0**100, tl.where(tiny, 2.0**-100, 1.0)).to(tl.float64)
        total = tl.sum(tl.sum(size * tl.where(order == L2, size, 1.0), 2), 0).to(tl.float64)
        total *= back * tl.where(order == L2, back, 1.0)
    return tl.where(order == LARGEST, largest.to(tl.float64), total)


@triton.jit
def join(a: tl.tensor, b: tl.tensor, order: tl.tensor) -> tl.tensor:
    larger = tl.maximum(magnitude_bits(a), magnitude_bits(b)).to(tl.float64, bitcast=True)
    return tl.where(order == LARGEST, larger, a + b)


@triton.jit
def join_all(parts: tl.tensor, order: tl.tensor) -> tl.tensor:
    if order == LARGEST:
        total = tl.max(magnitude_bits(parts), 0).to(tl.float64, bitcast=True)
    else:
        total = tl.sum(parts, 0)
    return total


@triton.jit
def include(
    raw: tl.tensor,
    clamped: tl.tensor,
    x: tl.tensor,
    limit: tl.tensor,
    clamps: tl.tensor,
    order: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    if clamps:
        clamped = join(clamped, fold(tl.where(tl.abs(x) > limit, limit, x), order), order)
    return join(raw, fold(x, order), order), clamped


@triton.jit
def reduce_chunks(
    raw: tl.tensor,
    clamped: tl.tensor,
    src: tl.tensor,
    numel: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    inv_scale: tl.tensor,
    clip_value: tl.tensor,
    dst: tl.tensor,
    order: tl.tensor,
    SRC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    limit, clamps = clip_value.to(working_type(SRC)), clip_value != INF
    if clamps & (dst == FLOAT16):
        limit = rounded(limit, FLOAT16).to(limit.dtype)
    if clamps & (dst == BFLOAT16):
        limit = rounded(limit, BFLOAT16).to(limit.dtype)
    at, middle, end, edge_at = partition(head_of(src, SRC), numel, first, last, True)
    while at < middle:
        x = widen(by_thread(tl.load(whole_chunk(src, at, SRC, SRC))), SRC) * inv_scale
        raw, clamped = include(raw, clamped, x, limit, clamps, order)
        at += CHUNK
    while edge_at < end:
        pointers, inside = edge(src, edge_at, end, SRC)
        # The padding stays zero even if the loss scale has collapsed to 0.
        x = tl.where(inside, widen(tl.load(pointers, inside), SRC) * inv_scale, 0.0)
        raw, clamped = include(raw, clamped, x, limit, clamps, order)
        edge_at = tl.maximum(edge_at + EDGE, middle)
    return raw, clamped


@triton.jit
def counts_of(table: tl.tensor) -> tl.tensor:
    """The step counts as the first launch found them. The second reads these copies, so one of its
    programs may write a count while the others still need the old one."""
    return (workspace_of(table) + 2 * tl.load(table + PARTIALS)).to(tl.pointer_type(tl.float32))


@triton.jit
def move_counts(table: tl.tensor, ADVANCES: tl.constexpr) -> None:
    """Copies the step counts, or sets each to one more than its copy."""
    at, count = tl.full((), 0, tl.int64), tl.load(table + PARAMETERS)
    while at < count:
        index = at + tl.arange(0, THREADS)
        steps = tl.load(parameters_of(table) + index * PARAMETER_WORDS + STEPS, index < count, 0)
        counts, copies = pointer(steps, FLOAT32), counts_of(table) + index
        if ADVANCES:
            tl.store(counts, tl.load(copies, steps != 0) + 1.0, steps != 0)
        else:
            tl.store(copies, tl.load(counts, steps != 0), steps != 0)
        at += THREADS


@triton.jit
def reduce_kernel(table: tl.tensor, DTYPES: tl.constexpr) -> None:
    if tl.program_id(0) == 0:
        move_counts(table, False)
    if tl.load(table + PARTIALS) > 0:
        inv_scale, clip_value = inverse_scale(table), number(table + CLIP_VALUE)
        order, steps = tl.load(table + ORDER), tl.load(table + PARAMETERS) > 0
        raw = tl.full((THREADS,), 0.0, tl.float64)
        clamped = raw
        entry, chunk, stop = own_chunks(table)
        while chunk < stop:
            src, _dst, numel, kind, first, last = read_entry(table, entry, chunk, stop)
            dst = tl.where(steps, FLOAT32, kind & 3)  # An update does not round the clamp.
            for i in tl.static_range(len(DTYPES)):
                if ((kind >> 2) & 3 == DTYPES[i]) & (first < last):
                    raw, clamped = reduce_chunks(
                        raw, clamped, src, numel, first, last, inv_scale, clip_value, dst, order,
                        DTYPES[i],
                    )  # fmt: skip
            chunk += last - first
            entry += 1
        partial = workspace_of(table) + tl.program_id(0)
        tl.store(partial, join_all(raw, order))
        if clip_value != INF:
            tl.store(partial + tl.load(table + PARTIALS), join_all(clamped, order))
