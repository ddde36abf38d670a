// A list of tensors as a kernel parameter, and how it is cut into chunks.
#pragma once

#include <cuda_runtime.h>

#include "entry.h"

namespace fastclip::cuda {

// 1,024 threads fit a multiprocessor of every architecture, at 64 registers each. With four
// 16-byte loads a thread they keep 64 KB in flight, about three times what hides an H100's latency.
constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kLoads = 4;
constexpr int kVectorBytes = 16;
constexpr int kChunkVectors = kThreads * kLoads;

// Memory is written in sectors of 32 bytes, which two warps should not share.
constexpr int kSectorBytes = 32;

// A tensor is a head up to the first sector boundary, whole vectors, and a tail.
struct Cut {
  int head;
  int64_t vectors;
  int tail;
};

FASTCLIP_HOST_DEVICE inline Cut cut(const void* src, int64_t numel, unsigned item_bytes) {
  const int64_t gap = (0 - reinterpret_cast<uintptr_t>(src)) % kSectorBytes / item_bytes;
  const int64_t head = gap < numel ? gap : numel;
  const uint64_t bytes = (numel - head) * item_bytes;
  return {static_cast<int>(head), static_cast<int64_t>(bytes / kVectorBytes),
          static_cast<int>(bytes % kVectorBytes / item_bytes)};
}

// What a block works on at a time: up to kChunkVectors of one tensor. A tensor's first chunk also
// has its head and tail, one element a thread. Positions count elements from the tensor's start.
struct Chunk {
  int64_t first;
  int vectors;
  int64_t edge;  // The calling thread's element of the head or tail; negative if it has none.
};

// Which chunks each tensor of a table has. They are found by search and not listed, so the capacity
// does not depend on the tensors' sizes.
template <int kCapacity>
struct Chunks {
  static constexpr int kSlots = kCapacity;

  int count;
  uint32_t starts[kCapacity + 1];  // Each tensor's first chunk, then the number of chunks.

  void clear() { count = 0, starts[0] = 0; }

  // Adds a tensor of `size` units, unless the table is full.
  bool append(int64_t size, int per_chunk) {
    if (count == kCapacity) return false;
    // An empty tensor has a chunk too, which spares the kernels a special case.
    const int64_t stop = starts[count] + (size ? (size - 1) / per_chunk + 1 : 1);
    if (stop > INT32_MAX && count > 0) return false;  // Terabytes: only repeats get there.
    starts[++count] = static_cast<uint32_t>(stop);
    return true;
  }

  FASTCLIP_HOST_DEVICE uint32_t chunks() const { return starts[count]; }

  // The tensor that has chunk `index`. In large tensors the last answer is a good guess.
  __device__ int tensor_of(uint32_t index, int guess) const {
    if (starts[guess] <= index && index < starts[guess + 1]) return guess;
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (starts[middle] <= index) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// It is passed by value, so a CUDA graph records it and nothing is uploaded.
template <int kCapacity>
struct Table : Chunks<kCapacity> {
  struct Slot {
    const void* src;
    void* dst;
    int64_t numel;
  };
  struct DTypes {
    DType src, dst;
  };

  bool copies;
  DTypes dtypes[kCapacity];
  Slot slots[kCapacity];

  // Takes as many entries as fit, at least one, and returns the first that is left.
  const Entry* fill(const Entry* entry, const Entry* end) {
    this->clear(), copies = false;
    for (int at = 0; entry != end; ++entry, ++at) {
      const int64_t vectors = cut(entry->src, entry->numel, item_size(entry->src_dtype)).vectors;
      if (!this->append(vectors, kChunkVectors)) break;
      dtypes[at] = {entry->src_dtype, entry->dst_dtype};
      slots[at] = {entry->src, entry->dst, entry->numel};
      copies |= entry->dst != entry->src;
    }
    return entry;
  }

  template <class T>
  __device__ Chunk chunk(int tensor, uint32_t index) const {
    const int64_t numel = slots[tensor].numel;
    const Cut parts = cut(slots[tensor].src, numel, sizeof(T));
    const int64_t before = static_cast<int64_t>(index - this->starts[tensor]) * kChunkVectors;
    const int64_t left = parts.vectors - before;
    const int thread = threadIdx.x, edges = before == 0 ? parts.head + parts.tail : 0;
    return {parts.head + before * static_cast<int>(kVectorBytes / sizeof(T)),
            left < kChunkVectors ? static_cast<int>(left) : kChunkVectors,
            thread >= edges       ? -1
            : thread < parts.head ? thread
                                  : numel - edges + thread};
  }
};

// A launch copies all of its parameters, so short lists get a table of their own. Parameters may
// take 4,096 bytes, or 32,764 with a toolkit and a driver of CUDA 12.1 or later.
constexpr int kLargeParametersSince = 12010;
constexpr int kSmallTable = 128;
constexpr int kLargeTable = CUDART_VERSION >= kLargeParametersSince ? 1024 : kSmallTable;

}  // namespace fastclip::cuda
