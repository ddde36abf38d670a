"""The kernel that writes gradients: by a given norm, or as the second launch of a clip."""

import triton
import triton.language as tl

from .decide import decide
from .elements import INF, item_size, narrow, rounded, widen
from .table import (
    CHUNK,
    EDGE,
    edge,
    head_of,
    own_chunks,
    partition,
    read_entry,
    whole_chunk,
)
from .verdict import clamped, inverse_scale


@triton.constexpr_function
def has_copies(kinds: tuple[int, ...]) -> bool:
    return any(kind // 4 != kind % 4 for kind in kinds)


@triton.jit
def stepped(
    stored: tl.tensor,
    inv_scale: tl.tensor,
    limit: tl.tensor,
    factor: tl.tensor,
    SRC: tl.constexpr,
    DST: tl.constexpr,
) -> tl.tensor:
    x = clamped(widen(stored, SRC) * inv_scale, limit)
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
) -> None:
    limit = rounded(clip_value, DST)
    # If any head aligns both sides of a copy, that of the narrower side does.
    NARROW: tl.constexpr = SRC if item_size(SRC) <= item_size(DST) else DST
    head = head_of(src if NARROW == SRC else dst, NARROW)
    aligned = ((src + head * item_size(SRC)) | (dst + head * item_size(DST))) & 15 == 0
    at, middle, end, edge_at = partition(head, numel, first, last, aligned)
    while at < middle:
        x = tl.load(whole_chunk(src, at, SRC, NARROW))
        y = stepped(x, inv_scale, limit, factor, SRC, DST)
        tl.store(whole_chunk(dst, at, DST, NARROW), y)
        at += CHUNK
    while edge_at < end:
        sources, inside = edge(src, edge_at, end, SRC)
        destinations, inside = edge(dst, edge_at, end, DST)
        y = stepped(tl.load(sources, inside), inv_scale, limit, factor, SRC, DST)
        tl.store(destinations, y, inside)
        edge_at = tl.maximum(edge_at + EDGE, middle)


@triton.jit
def transform_kernel(table: tl.tensor, KINDS: tl.constexpr) -> None:
    inv_scale = inverse_scale(table)
    limit, factor, _skipped = decide(table)
    changes = (inv_scale != 1.0) | (limit != INF) | (factor != 1.0)
    if changes | has_copies(KINDS):
        entry, chunk, stop = own_chunks(table)
        while chunk < stop:
            src, dst, numel, kind, first, last = read_entry(table, entry, chunk, stop)
            for i in tl.static_range(len(KINDS)):
                if (kind == KINDS[i]) & (first < last) & (changes | (src != dst)):
                    transform_chunks(
                        src, dst, numel, first, last, inv_scale, limit, factor,
                        KINDS[i] // 4, KINDS[i] % 4,
                    )  # fmt: skip
            chunk += last - first
            entry += 1
