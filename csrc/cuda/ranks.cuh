// Joins what the ranks have gathered, in one block. Each thread takes some shards of a row.
#pragma once

#include <cassert>

#include "cuda/block.cuh"
#include "ranks.h"

namespace fastclip::cuda {

__global__ void __launch_bounds__(kThreads)
    ranks_kernel(const ranks::Row* tables, const ranks::Grid __grid_constant__ grid,
                 ranks::Row* joined, float* norm, bool asserts) {
  const auto add = [&](ranks::Row a, ranks::Row b) { return ranks::add(grid.order, a, b); };
  ranks::Row total{};
  for (int row = 0; row < grid.rows; ++row) {
    const int shards = grid.ranks_along(grid.sharded_dims(row));
    ranks::Row sum{};
    for (int shard = threadIdx.x; shard < shards; shard += kThreads) {
      sum = add(sum, ranks::shard_of(tables, grid, row, shard));
    }
    sum = join_block(sum, add);
    if (threadIdx.x == 0) joined[row] = ranks::finished(grid.order, sum);
    total = add(total, sum);
  }
  if (threadIdx.x != 0) return;
  joined[grid.rows] = total = ranks::finished(grid.order, total);
  *norm = static_cast<float>(total.raw);
  assert((!asserts || total.missing >= 0) && "the ranks disagree on which gradients are None");
}

}  // namespace fastclip::cuda
