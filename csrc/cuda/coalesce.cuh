// Sums the rows of a sparse gradient that share an index, in float64 and in a fixed order.
//
// A thread adds up a few columns of one run. So that a hot row does not hold its threads for the
// whole call, the first launch adds up each tile that lies within one run. With tiles of 4, the run
// [2, 13) is then rows 2 and 3, tiles 1 and 2, and row 12.
#pragma once

#include <cassert>

#include "cuda/element.cuh"
#include "rows.h"

namespace fastclip::cuda {

// Calls `visit` with this thread's share of the numbers below `count`.
template <class Visit>
__device__ __forceinline__ void across_grid(int64_t count, Visit visit) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
#pragma unroll 1
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += stride) visit(i);
}

// The sums of one column, or of as many as 16 bytes hold.
template <class T, int kCount>
struct Columns {
  static constexpr int kWidth = kCount;

  int64_t first;
  double sums[kCount] = {};

  __device__ __forceinline__ void add_rows(const Runs& runs, int64_t begin, int64_t end) {
#pragma unroll 4
    for (int64_t i = begin; i < end; ++i) {
      const T* from = static_cast<const T*>(runs.values) + runs.positions[i] * runs.width + first;
      if constexpr (kCount == 1) {
        sums[0] += value_of(*from);
      } else {
        const auto pack = Pack<T>::load(from);
#pragma unroll
        for (int k = 0; k < kCount; ++k) sums[k] += pack[k];
      }
    }
  }

  __device__ __forceinline__ void store(void* rows, int64_t offset) const {
    T* to = static_cast<T*>(rows) + offset + first;
    if constexpr (kCount == 1) {
      *to = round_to<T>(Compute<T>(sums[0]));
    } else {
      Pack<T> pack;
#pragma unroll
      for (int k = 0; k < kCount; k += 2) {
        pack.set_pair(k, Compute<T>(sums[k]), Compute<T>(sums[k + 1]));
      }
      pack.store(to);
    }
  }
};

FASTCLIP_HOST_DEVICE inline bool is_packed(const Runs& runs) {
  const auto addresses = uintptr_t(runs.values) | uintptr_t(runs.sums);
  return (addresses | runs.width * item_size(runs.dtype)) % kVectorBytes == 0;
}

// Calls visit(row, Columns) for this thread's share of `rows` rows.
template <class Visit>
__device__ __forceinline__ void across_columns(const Runs& runs, int64_t rows, Visit visit) {
  const auto as = [&](auto empty) {
    const int64_t per_row = runs.width / empty.kWidth;
    across_grid(rows * per_row, [&](int64_t i) {
      visit(i / per_row, decltype(empty){i % per_row * empty.kWidth});
    });
  };
  with_type(runs.dtype, [&](auto type) {
    using T = decltype(type);
    is_packed(runs) ? as(Columns<T, kPerVector<T>>{}) : as(Columns<T, 1>{});
  });
}

__global__ void __launch_bounds__(kThreads)
    tiles_kernel(const Runs __grid_constant__ runs, int64_t* starts, double* tiles) {
  const int64_t last = runs.keys[runs.rows - 1], count = runs.ranks[runs.rows - 2] + 1;
  across_grid(runs.rows + 1, [&](int64_t i) {
    const auto begin = [&](int64_t run, int64_t at, int64_t key) {
      // Only indices out of range can make more runs than there is room for.
      if (run <= runs.capacity) starts[run] = at;
      if (run < runs.capacity) runs.distinct[run] = key;
    };
    if (i >= count) begin(i, runs.rows, last);
    if (i == 0) {
      assert(runs.keys[0] >= 0 && last < runs.cells && "a sparse gradient's index is out of range");
      begin(0, 0, runs.keys[0]);
    } else if (i < runs.rows && runs.keys[i] != runs.keys[i - 1]) {
      begin(runs.ranks[i - 1], i, runs.keys[i]);
    }
  });
  across_columns(runs, runs.rows / runs.tile, [&](int64_t tile, auto own) {
    const int64_t begin = tile * runs.tile, end = begin + runs.tile;
    if (runs.keys[begin] != runs.keys[end - 1]) return;
    own.add_rows(runs, begin, end);
#pragma unroll
    for (int k = 0; k < own.kWidth; ++k) tiles[tile * runs.width + own.first + k] = own.sums[k];
  });
}

__global__ void __launch_bounds__(kThreads)
    sums_kernel(const Runs __grid_constant__ runs, const int64_t* starts, const double* tiles) {
  across_columns(runs, runs.capacity, [&](int64_t run, auto own) {
    int64_t at = starts[run];
    const int64_t end = starts[run + 1], boundary = (at + runs.tile - 1) & -runs.tile;
    if (boundary + runs.tile <= end) {
      own.add_rows(runs, at, boundary);
      const double* from = tiles + boundary / runs.tile * runs.width + own.first;
#pragma unroll 4
      for (at = boundary; at + runs.tile <= end; at += runs.tile, from += runs.width) {
#pragma unroll
        for (int k = 0; k < own.kWidth; ++k) own.sums[k] += from[k];
      }
    }
    own.add_rows(runs, at, end);
    own.store(runs.sums, run * runs.width);
  });
}

}  // namespace fastclip::cuda
