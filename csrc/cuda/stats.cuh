// Statistics for each tensor, in two launches. Each block of the first takes `span` consecutive
// chunks and leaves a partial row for every tensor it meets, at block + tensor: both only grow
// along the list, so no two rows collide.
#pragma once

#include "cuda/block.cuh"
#include "cuda/gpu.h"

namespace fastclip::cuda {

__device__ __forceinline__ TensorStats empty_row() { return {0, kInfinity, -kInfinity, 0, 0}; }

__device__ __forceinline__ TensorStats join_rows(TensorStats a, TensorStats b) {
  return {a.sum_of_squares + b.sum_of_squares, -max_or_nan(-a.min, -b.min),
          max_or_nan(a.max, b.max), a.zeros + b.zeros, a.nonfinite + b.nonfinite};
}

template <class T>
__device__ __forceinline__ void add_share(TensorStats& row, const Share<T>& share) {
  using F = Compute<T>;
  F squares = 0, low = F(kInfinity), high = -low;
  int zeros = 0;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (!share.has(i)) continue;
    F sum = 0;
#pragma unroll
    for (int j = 0; j < kPerVector<T>; ++j) {
      const F x = share.packs[i][j];
      sum = std::fma(x, x, sum);
      low = std::fmin(low, x), high = std::fmax(high, x);
      zeros += x == 0;
    }
    squares += sum;
  }
  // Any element that is not finite shows in the sum, and is then counted the slow way.
  const bool out_of_range = !(squares < F(kInfinity)) || share.underflowed(squares);
  if (!out_of_range) row = join_rows(row, {squares, low, high, static_cast<double>(zeros), 0});
  share.one_by_one(out_of_range, [&](double x) {
    row = join_rows(row, {x * x, x, x, x == 0 ? 1.0 : 0.0, is_finite(x) ? 0.0 : 1.0});
  });
}

template <int kCapacity>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    stats_kernel(const Table<kCapacity> __grid_constant__ table, uint32_t span,
                 TensorStats* partials) {
  uint32_t index = blockIdx.x * span;
  const uint32_t end = index + span < table.chunks() ? index + span : table.chunks();
  for (int tensor = table.tensor_of(index, 0); index < end; ++tensor) {
    TensorStats row = empty_row();
    for (; index < end && index < table.starts[tensor + 1]; ++index) {
      with_type(table.dtypes[tensor].src, [&](auto type) {
        using T = decltype(type);
        add_share(row, Share<T>(table.slots[tensor].src, table.template chunk<T>(tensor, index)));
      });
    }
    row = join_block(row, [](TensorStats a, TensorStats b) { return join_rows(a, b); });
    if (threadIdx.x == 0) partials[blockIdx.x + tensor] = row;
  }
}

// One block a tensor.
template <int kCapacity>
__global__ void __launch_bounds__(kThreads)
    rows_kernel(const Table<kCapacity> __grid_constant__ table, uint32_t span,
                const TensorStats* partials, TensorStats* rows) {
  const uint32_t tensor = blockIdx.x;
  const uint32_t first = table.starts[tensor] / span, last = (table.starts[tensor + 1] - 1) / span;
  TensorStats row = empty_row();
  for (uint32_t block = first + threadIdx.x; block <= last; block += kThreads) {
    row = join_rows(row, partials[block + tensor]);
  }
  row = join_block(row, [](TensorStats a, TensorStats b) { return join_rows(a, b); });
  if (threadIdx.x == 0) rows[tensor] = row;
}

}  // namespace fastclip::cuda
