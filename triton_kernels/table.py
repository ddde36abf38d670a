"""The table that tells the kernels where the tensors are, and how they walk through it.

After its header come the entries, then the number of chunks before each entry and after the last,
and for an optimizer the parameters and the groups. Each program takes an equal run of chunks.
"""

import triton
import triton.language as tl

from .elements import item_size, pointer, stored_type
from .header import ENTRIES, HEADER_WORDS, SHARE

THREADS = tl.constexpr(256)
# 16 elements a thread keep enough loads in flight, and their float32 sum within 1e-6.
CHUNK = tl.constexpr(16 * 256)
# What is not a whole aligned chunk takes masked scalar loads. In pieces as long as a chunk, their
# addresses would take twice the registers, and so halve the occupancy.
EDGE = tl.constexpr(4 * 256)
# Enough to fill the largest GPUs, and few enough that each can afford to add up all the partials.
MAX_PROGRAMS = tl.constexpr(1024)
# Source, destination or weight, numel, and the kind: 4 * the source's dtype + the other's, plus
# 16 * the weight's form.
ENTRY_WORDS = tl.constexpr(4)
# A parameter's words, after the addresses of its master copy or remainder and of three slots.
SCALES = tl.constexpr(4)
STEPS = tl.constexpr(5)
GROUP = tl.constexpr(6)
PLACE = tl.constexpr(7)
UNSCALES = tl.constexpr(8)
PARAMETER_WORDS = tl.constexpr(9)


@triton.jit
def starts_of(table: tl.tensor) -> tl.tensor:
    return table + HEADER_WORDS + tl.load(table + ENTRIES) * ENTRY_WORDS


@triton.jit
def parameters_of(table: tl.tensor) -> tl.tensor:
    return starts_of(table) + tl.load(table + ENTRIES) + 1


@triton.jit
def own_chunks(table: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first entry, first chunk, and the chunk after its last."""
    starts, high, share = starts_of(table), tl.load(table + ENTRIES), tl.load(table + SHARE)
    chunk = tl.program_id(0).to(tl.int64) * share
    stop = tl.minimum(chunk + share, tl.load(starts + high))
    low = tl.full((), 0, tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        before = tl.load(starts + middle) <= chunk
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low, chunk, stop


@triton.jit
def read_entry(
    table: tl.tensor, entry: tl.tensor, chunk: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The entry's words, and which of its own chunks lie in [chunk, stop)."""
    row, starts = table + HEADER_WORDS + entry * ENTRY_WORDS, starts_of(table) + entry
    start = tl.load(starts)
    first, last = chunk - start, tl.minimum(tl.load(starts + 1), stop) - start
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), first, last


@triton.jit
def head_of(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The number of elements before the first 16-byte boundary, where chunk 0 begins."""
    return (-address & 15) // item_size(DTYPE)


@triton.jit
def partition(
    head: tl.tensor, numel: tl.tensor, first: tl.tensor, last: tl.tensor, aligned: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Turns chunks into element offsets: whole chunks in [begin, middle), edges in [middle, end).

    The last result is where the edges start. The head is one too: it goes with chunk 0, as the
    end of an edge that starts before the tensor does.
    """
    begin = head + first * CHUNK
    end = tl.minimum(head + last * CHUNK, numel)
    middle = begin + tl.where(aligned, tl.maximum(end - begin, 0) // CHUNK * CHUNK, 0)
    return begin, middle, end, tl.where((first == 0) & (head > 0), head - EDGE, middle)


@triton.jit
def aligned_at(address: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Without the hint, a pointer out of a table gets scalar loads. It is lost on the result of a
    call, so this cannot use `pointer`."""
    start = (address + offset * item_size(DTYPE)).to(tl.pointer_type(stored_type(DTYPE)))
    return tl.multiple_of(start, 16)


@triton.jit
def whole_chunk(
    address: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr, NARROW: tl.constexpr
) -> tl.tensor:
    """Pointers to an aligned chunk, in rows of as many elements as 16 bytes of ``NARROW``.

    Triton gives loads of one shape one layout, so flat chunks would make a mixed list's float32
    tensors pass through shared memory.
    """
    VECTOR: tl.constexpr = 16 // item_size(NARROW)
    index = tl.arange(0, CHUNK // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    return aligned_at(address, offset, DTYPE) + index


@triton.jit
def by_thread(chunk: tl.tensor) -> tl.tensor:
    """Puts the threads on axis 1, so that reducing the other two needs no communication."""
    return tl.reshape(chunk, (chunk.shape[0] // THREADS, THREADS, chunk.shape[1]))


@triton.jit
def edge(
    address: tl.tensor, offset: tl.tensor, end: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to an edge of any alignment, shaped as by `by_thread`, and which lie in [0, end)."""
    begin = tl.maximum(offset, 0)
    count = (tl.minimum(offset + EDGE, end) - begin).to(tl.int32)
    start = pointer(address + begin * item_size(DTYPE), DTYPE)
    rows = tl.arange(0, EDGE // THREADS)[:, None, None]
    index = rows * THREADS + tl.arange(0, THREADS)[None, :, None]
    return start + index, index < count
