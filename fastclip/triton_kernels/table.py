"""The table that tells the kernels where the tensors are, on the host and on the device.

It holds the entries of `TensorList.table`, and then the number of chunks before each entry and
after the last. Each program takes an equal run of consecutive chunks.
"""

from array import array
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastclip.triton_kernels.elements import item_size, stored_type

THREADS = tl.constexpr(256)
# 16 elements a thread keep enough loads in flight, and their float32 sum within 1e-6.
CHUNK = tl.constexpr(16 * 256)
# What is not a whole aligned chunk takes masked scalar loads. In pieces as long as a chunk, their
# addresses would take twice the registers, and so halve the occupancy.
EDGE = tl.constexpr(4 * 256)
# Enough to fill the largest GPUs, and few enough that each can afford to add up all the partials.
MAX_PROGRAMS = tl.constexpr(1024)
# Source, destination, numel, source dtype, destination dtype.
ENTRY_WORDS = tl.constexpr(5)
# 2 KB of kernel arguments, of the 4 KB that every GPU takes.
WORDS_BY_VALUE = 256


class Table(NamedTuple):
    words: "array[int]"
    entries: int
    pairs: tuple[int, ...]
    """``4 * source dtype + destination dtype`` of every kind of entry; only these are compiled."""
    programs: int
    share: int
    """Chunks a program."""


# Keyed by the addresses and sizes themselves, so never stale. torch's allocator tends to give
# each step's gradients the places of the last step's.
@lru_cache(maxsize=16)
def plan(entries: bytes, max_programs: int) -> Table:
    words, stride, chunk = array("q", entries), ENTRY_WORDS.value, CHUNK.value
    numels = words[2::stride]
    pairs = {4 * src + dst for src, dst in zip(words[3::stride], words[4::stride], strict=True)}
    words.extend(accumulate([-(-numel // chunk) for numel in numels], initial=0))
    chunks = max(words[-1], 1)
    share = -(-chunks // max_programs)
    return Table(words, len(numels), tuple(sorted(pairs)), -(-chunks // share), share)


def disjoint_rounds(entries: bytes) -> list[bytes]:
    """Deals entries into rounds, so that two that write the same byte keep their order."""
    words, stride = array("q", entries), ENTRY_WORDS.value
    spans = sorted(
        (words[at + 1], words[at + 2] * item_size(words[at + 4]), at)
        for at in range(0, len(words), stride)
    )
    clusters: list[list[int]] = []
    end = 0
    for begin, size, at in spans:
        if begin >= end:
            clusters.append([])
        if size:
            clusters[-1].append(at)
        end = max(end, begin + size)
    rounds = [array("q") for _ in range(max(map(len, clusters)))]
    for cluster in clusters:
        for turn, at in enumerate(sorted(cluster)):
            rounds[turn].extend(words[at : at + stride])
    return [each.tobytes() for each in rounds]


def upload(words: "array[int]", device: torch.device) -> Tensor:
    """Queues a copy on the current stream. Not for graph capture."""
    host = torch.frombuffer(words, dtype=torch.int64)
    # torch does not reuse pinned memory until the copies that read it have run.
    return host.pin_memory().to(device, non_blocking=True) if device.type != "cpu" else host


def upload_by_value(words: "array[int]", device: torch.device) -> Tensor:
    """Writes the table from kernel arguments, which a captured graph owns and replays.

    A captured copy would read host memory that has long been freed.
    """
    size = WORDS_BY_VALUE
    # Triton compiles again when a tuple's integer changes its width or its divisibility by 16.
    coded = [1 << 62 | word << 1 | 1 for word in [*words, *[0] * (-len(words) % size)]]
    table = torch.empty(len(coded), dtype=torch.int64, device=device)
    for at in range(0, len(coded), size):
        write_words[(1,)](table[at:], tuple(coded[at : at + size]), size, num_warps=1)
    return table


@triton.jit
def write_words(table: tl.tensor, coded: tl.tuple, SIZE: tl.constexpr) -> None:
    for i in tl.static_range(SIZE):
        tl.store(table + i, (coded[i] - (1 << 62)) >> 1)


@triton.jit
def own_chunks(
    table: tl.tensor, entries: tl.tensor, share: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first entry, first chunk, and the chunk after its last."""
    starts = table + entries * ENTRY_WORDS
    chunk = tl.program_id(0).to(tl.int64) * share
    stop = tl.minimum(chunk + share, tl.load(starts + entries))
    low = tl.full((), 0, tl.int64)
    high = entries.to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        before = tl.load(starts + middle) <= chunk
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low, chunk, stop


@triton.jit
def read_entry(
    table: tl.tensor, entries: tl.tensor, entry: tl.tensor, chunk: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Source, destination, numel, dtype pair, and which of its own chunks lie in [chunk, stop)."""
    row = table + entry * ENTRY_WORDS
    starts = table + entries * ENTRY_WORDS + entry
    start = tl.load(starts)
    end = tl.minimum(tl.load(starts + 1), stop)
    pair = 4 * tl.load(row + 3) + tl.load(row + 4)
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), pair, chunk - start, end - start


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
def whole_chunk(
    address: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr, NARROW: tl.constexpr
) -> tl.tensor:
    """Pointers to an aligned chunk, in rows of as many elements as 16 bytes of ``NARROW``.

    Triton gives loads of one shape one layout, so flat chunks would make a mixed list's float32
    tensors pass through shared memory.
    """
    VECTOR: tl.constexpr = 16 // item_size(NARROW)
    index = tl.arange(0, CHUNK // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    start = (address + offset * item_size(DTYPE)).to(tl.pointer_type(stored_type(DTYPE)))
    # Without the hint, a pointer out of a table gets scalar loads.
    return tl.multiple_of(start, 16) + index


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
    start = (address + begin * item_size(DTYPE)).to(tl.pointer_type(stored_type(DTYPE)))
    rows = tl.arange(0, EDGE // THREADS)[:, None, None]
    index = rows * THREADS + tl.arange(0, THREADS)[None, :, None]
    return start + index, index < count
