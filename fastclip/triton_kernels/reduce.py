"""The first launch of a norm: each program leaves a float64 partial, before and after the clamp.

Nothing is atomic and every sum has a fixed order, so the bits repeat.
"""

import triton
import triton.language as tl

from fastclip.triton_kernels.elements import rounded, widen
from fastclip.triton_kernels.rule import inverse_scale, scalar
from fastclip.triton_kernels.table import (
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
    whole_chunk,
)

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
def fold(x: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Each thread's sum of magnitudes or of squares, or its largest magnitude, in float64."""
    if ORDER == LARGEST:
        return tl.max(tl.max(magnitude_bits(x), 2), 0).to(x.dtype, bitcast=True).to(tl.float64)
    elif x.dtype == tl.float64:
        return tl.sum(tl.sum(x * x if ORDER == L2 else tl.abs(x), 2), 0)
    else:
        # Most GPUs are too slow at float64 to use it for every element. A thread whose squares
        # might leave float32's range shifts them back by a power of two, which is exact.
        largest = tl.max(tl.max(tl.abs(x), 2), 0)
        huge, tiny = largest > 2.0**50, largest < 2.0**-50
        shifted = x * tl.where(huge, 2.0**-100, tl.where(tiny, 2.0**100, 1.0))[None, :, None]
        back = tl.where(huge, 2.0**100, tl.where(tiny, 2.0**-100, 1.0)).to(tl.float64)
        if ORDER == L2:
            return tl.sum(tl.sum(shifted * shifted, 2), 0).to(tl.float64) * back * back
        else:
            return tl.sum(tl.sum(tl.abs(shifted), 2), 0).to(tl.float64) * back


@triton.jit
def join(a: tl.tensor, b: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    if ORDER == LARGEST:
        return tl.maximum(magnitude_bits(a), magnitude_bits(b)).to(tl.float64, bitcast=True)
    else:
        return a + b


@triton.jit
def join_all(parts: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    if ORDER == LARGEST:
        return tl.max(magnitude_bits(parts), 0).to(tl.float64, bitcast=True)
    else:
        return tl.sum(parts, 0)


@triton.jit
def include(
    raw: tl.tensor,
    clamped: tl.tensor,
    x: tl.tensor,
    limit: tl.tensor,
    ORDER: tl.constexpr,
    CLAMPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if CLAMPS:
        clamped = join(clamped, fold(tl.where(tl.abs(x) > limit, limit, x), ORDER), ORDER)
    return join(raw, fold(x, ORDER), ORDER), clamped


@triton.jit(do_not_specialize=["entries", "share"], do_not_specialize_on_alignment=["scale_at"])
def reduce_kernel(
    table: tl.tensor,
    entries: tl.int64,
    share: tl.int64,
    partials: tl.tensor,
    scale: tl.float64,
    scale_at: tl.tensor | None,
    clip_value: tl.float64,
    PAIRS: tl.constexpr,
    ORDER: tl.constexpr,
    CLAMPS: tl.constexpr,
) -> None:
    inv_scale = inverse_scale(scale, scale_at)
    raw = tl.full((THREADS,), 0.0, tl.float64)
    clamped = raw
    entry, chunk, stop = own_chunks(table, entries, share)
    while chunk < stop:
        src, _dst, numel, pair, first, last = read_entry(table, entries, entry, chunk, stop)
        for i in tl.static_range(len(PAIRS)):
            if (pair == PAIRS[i]) & (first < last):
                raw, clamped = reduce_chunks(
                    raw, clamped, src, numel, first, last, inv_scale, scalar(clip_value, None),
                    PAIRS[i] // 4, PAIRS[i] % 4, ORDER, CLAMPS,
                )  # fmt: skip
        chunk += last - first
        entry += 1
    tl.store(partials + tl.program_id(0), join_all(raw, ORDER))
    if CLAMPS:
        tl.store(partials + MAX_PROGRAMS + tl.program_id(0), join_all(clamped, ORDER))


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
    SRC: tl.constexpr,
    DST: tl.constexpr,
    ORDER: tl.constexpr,
    CLAMPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    limit = rounded(clip_value, DST)
    at, middle, end, edge_at = partition(head_of(src, SRC), numel, first, last, True)
    while at < middle:
        x = widen(by_thread(tl.load(whole_chunk(src, at, SRC, SRC))), SRC) * inv_scale
        raw, clamped = include(raw, clamped, x, limit, ORDER, CLAMPS)
        at += CHUNK
    while edge_at < end:
        pointers, inside = edge(src, edge_at, end, SRC)
        # The padding stays zero even if the loss scale has collapsed to 0.
        x = tl.where(inside, widen(tl.load(pointers, inside), SRC) * inv_scale, 0.0)
        raw, clamped = include(raw, clamped, x, limit, ORDER, CLAMPS)
        edge_at = tl.maximum(edge_at + EDGE, middle)
    return raw, clamped


@triton.jit
def norm_of(partials: tl.tensor, programs: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, MAX_PROGRAMS)
    total = join_all(tl.load(partials + index, index < programs, 0.0), ORDER)
    return tl.sqrt(total) if ORDER == L2 else total


@triton.jit
def norms_of(
    partials: tl.tensor, programs: tl.tensor, ORDER: tl.constexpr, CLAMPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    raw = norm_of(partials, programs, ORDER)
    return raw, norm_of(partials + MAX_PROGRAMS, programs, ORDER) if CLAMPS else raw


@triton.jit(do_not_specialize=["programs"])
def norms_kernel(
    partials: tl.tensor,
    programs: tl.int32,
    out: tl.tensor,
    ORDER: tl.constexpr,
    CLAMPS: tl.constexpr,
) -> None:
    raw, clamped = norms_of(partials, programs, ORDER, CLAMPS)
    tl.store(out, raw)
    tl.store(out + 1, clamped)
