"""The kernels that write: by a given norm, or as the second launch of a clip.

In a clip every program adds up the same partials in the same order, so all of them reach the
same factor without talking to each other.
"""

import triton
import triton.language as tl

from fastclip.triton_kernels.elements import (
    INF,
    item_size,
    narrow,
    rounded,
    stored_type,
    widen,
    working_type,
)
from fastclip.triton_kernels.reduce import norm_of, norms_of
from fastclip.triton_kernels.rule import clip_factor, guarded, inverse_scale, is_finite, scalar
from fastclip.triton_kernels.table import (
    CHUNK,
    EDGE,
    edge,
    head_of,
    own_chunks,
    partition,
    read_entry,
    whole_chunk,
)


@triton.constexpr_function
def has_copies(pairs: tuple[int, ...]) -> bool:
    return any(pair // 4 != pair % 4 for pair in pairs)


@triton.jit
def stepped(
    stored: tl.tensor,
    inv_scale: tl.tensor,
    limit: tl.tensor,
    factor: tl.tensor,
    SRC: tl.constexpr,
    DST: tl.constexpr,
    CLAMPS: tl.constexpr,
) -> tl.tensor:
    x = widen(stored, SRC) * inv_scale
    if CLAMPS:
        low = limit * -1.0  # Triton negates by subtracting, which loses the sign of a zero.
        x = tl.where(x > limit, limit, tl.where(x < low, low, x))
    return narrow(x * factor.to(x.dtype), DST)


@triton.jit
def transform_chunks(
    src: tl.tensor,
    dst: tl.tensor,
    numel: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    inv_scale: tl.tensor,
    clip_value: tl.tensor,
    factor: tl.tensor,
    SRC: tl.constexpr,
    DST: tl.constexpr,
    CLAMPS: tl.constexpr,
) -> None:
    limit = rounded(clip_value, DST)
    # If any head aligns both sides of a copy, that of the narrower side does.
    NARROW: tl.constexpr = SRC if item_size(SRC) <= item_size(DST) else DST
    head = head_of(src if NARROW == SRC else dst, NARROW)
    aligned = ((src + head * item_size(SRC)) | (dst + head * item_size(DST))) & 15 == 0
    at, middle, end, edge_at = partition(head, numel, first, last, aligned)
    while at < middle:
        x = tl.load(whole_chunk(src, at, SRC, NARROW))
        y = stepped(x, inv_scale, limit, factor, SRC, DST, CLAMPS)
        tl.store(whole_chunk(dst, at, DST, NARROW), y)
        at += CHUNK
    while edge_at < end:
        sources, inside = edge(src, edge_at, end, SRC)
        destinations, inside = edge(dst, edge_at, end, DST)
        y = stepped(tl.load(sources, inside), inv_scale, limit, factor, SRC, DST, CLAMPS)
        tl.store(destinations, y, inside)
        edge_at = tl.maximum(edge_at + EDGE, middle)


@triton.jit
def transform(
    table: tl.tensor,
    entries: tl.tensor,
    share: tl.tensor,
    inv_scale: tl.tensor,
    limit: tl.tensor,
    factor: tl.tensor,
    PAIRS: tl.constexpr,
    CLAMPS: tl.constexpr,
) -> None:
    changes = (inv_scale != 1.0) | (limit != INF) | (factor != 1.0)
    if changes | has_copies(PAIRS):
        entry, chunk, stop = own_chunks(table, entries, share)
        while chunk < stop:
            src, dst, numel, pair, first, last = read_entry(table, entries, entry, chunk, stop)
            for i in tl.static_range(len(PAIRS)):
                if (pair == PAIRS[i]) & (first < last) & (changes | (src != dst)):
                    transform_chunks(
                        src, dst, numel, first, last, inv_scale, limit, factor,
                        PAIRS[i] // 4, PAIRS[i] % 4, CLAMPS,
                    )  # fmt: skip
            chunk += last - first
            entry += 1


@triton.jit(
    do_not_specialize=["entries", "share"],
    do_not_specialize_on_alignment=["scale_at", "max_norm_at", "total_norm_at"],
)
def transform_kernel(
    table: tl.tensor,
    entries: tl.int64,
    share: tl.int64,
    scale: tl.float64,
    scale_at: tl.tensor | None,
    clip_value: tl.float64,
    max_norm: tl.float64,
    max_norm_at: tl.tensor | None,
    total_norm: tl.float64,
    total_norm_at: tl.tensor | None,
    PAIRS: tl.constexpr,
    NORM: tl.constexpr,
    CLAMPS: tl.constexpr,
    GUARD: tl.constexpr,
) -> None:
    total = scalar(total_norm, total_norm_at)
    limit = scalar(clip_value, None)
    factor = clip_factor(scalar(max_norm, max_norm_at), total, working_type(NORM))
    if GUARD:
        limit, factor = guarded(total, limit, factor)
    transform(table, entries, share, inverse_scale(scale, scale_at), limit, factor, PAIRS, CLAMPS)


@triton.jit(
    do_not_specialize=["entries", "share", "programs"],
    do_not_specialize_on_alignment=["max_norm_at"],
)
def clip_kernel(
    table: tl.tensor,
    entries: tl.int64,
    share: tl.int64,
    partials: tl.tensor,
    programs: tl.int32,
    max_norm: tl.float64,
    max_norm_at: tl.tensor | None,
    out: tl.tensor,
    PAIRS: tl.constexpr,
    ORDER: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """With no ``PAIRS``, this only measures."""
    total = norm_of(partials, programs, ORDER)
    if tl.program_id(0) == 0:
        tl.store(out.to(tl.pointer_type(stored_type(NORM))), narrow(total, NORM))
    if len(PAIRS) > 0:
        factor = clip_factor(scalar(max_norm, max_norm_at), total, working_type(NORM))
        one = tl.full((), 1.0, tl.float32)
        transform(table, entries, share, one, scalar(INF, None), factor, PAIRS, False)


@triton.jit(
    do_not_specialize=["entries", "share", "programs"],
    do_not_specialize_on_alignment=["scale_at", "max_norm_at"],
)
def guarded_clip_kernel(
    table: tl.tensor,
    entries: tl.int64,
    share: tl.int64,
    partials: tl.tensor,
    programs: tl.int32,
    scale: tl.float64,
    scale_at: tl.tensor | None,
    clip_value: tl.float64,
    max_norm: tl.float64,
    max_norm_at: tl.tensor | None,
    norms: tl.tensor,
    found_inf: tl.tensor,
    found_inf_float: tl.tensor,
    PAIRS: tl.constexpr,
    ORDER: tl.constexpr,
    CLAMPS: tl.constexpr,
) -> None:
    """``norms`` takes the four norms of a `Report`. With no ``PAIRS``, this only measures."""
    TYPE: tl.constexpr = norms.dtype.element_ty
    raw, clamped = norms_of(partials, programs, ORDER, CLAMPS)
    raw = raw.to(TYPE)
    total = tl.where(is_finite(raw), clamped.to(TYPE), raw)  # The clamp must not hide an overflow.
    threshold = scalar(max_norm, max_norm_at)
    limit, factor = guarded(total, scalar(clip_value, None), clip_factor(threshold, total, TYPE))
    if tl.program_id(0) == 0:
        tl.store(norms, raw)
        tl.store(norms + 1, total)
        tl.store(norms + 2, threshold.to(TYPE))
        tl.store(norms + 3, total * factor.to(TYPE))
        tl.store(found_inf, is_finite(total) == 0)
        tl.store(found_inf_float, tl.where(is_finite(total), 0.0, 1.0))
    if len(PAIRS) > 0:
        inv_scale = inverse_scale(scale, scale_at)
        transform(table, entries, share, inv_scale, limit, factor, PAIRS, CLAMPS)
