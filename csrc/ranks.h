// How the ranks' norms become one, for the CPU and CUDA alike. fastclip/_backends/ranks.py says the
// same in Python, and what each field means.
#pragma once

#include "verdict.h"

namespace fastclip::ranks {

constexpr int kMaxDims = 4;

struct Row {
  double raw, clamped, missing, partial;
};

struct Grid {
  int sizes[kMaxDims];  // Padded with ones.
  int rows, sharded_rows;
  Order order;

  FASTCLIP_HOST_DEVICE int sharded_dims(int row) const { return row < sharded_rows ? row + 1 : 0; }

  // The number of ranks along a set of dimensions, given as bits.
  FASTCLIP_HOST_DEVICE int ranks_along(int dims) const {
    int count = 1;
    for (int dim = 0; dim < kMaxDims; ++dim) count *= dims >> dim & 1 ? sizes[dim] : 1;
    return count;
  }

  // With sizes {2, 3} and dimension 1 sharded, shard 2 has its replicas on ranks 4 and 5.
  FASTCLIP_HOST_DEVICE int64_t rank_of(int sharded, int shard, int replica) const {
    int64_t rank = 0, stride = 1;
    for (int dim = 0; dim < kMaxDims; stride *= sizes[dim++]) {
      const bool splits = sharded >> dim & 1;
      rank += (splits ? shard : replica) % sizes[dim] * stride;
      shard /= splits ? sizes[dim] : 1;
      replica /= splits ? 1 : sizes[dim];
    }
    return rank;
  }
};

FASTCLIP_HOST_DEVICE inline double larger(double a, double b) { return a > b || a != a ? a : b; }

// Joins disjoint parts. Until `finished`, a 2-norm is held as its square.
FASTCLIP_HOST_DEVICE inline Row add(Order order, Row a, Row b) {
  const double missing = a.missing + b.missing;
  if (order == Order::inf) return {larger(a.raw, b.raw), larger(a.clamped, b.clamped), missing, 0};
  return {a.raw + b.raw, a.clamped + b.clamped, missing, 0};
}

FASTCLIP_HOST_DEVICE inline Row finished(Order order, Row sum) {
  if (order != Order::l2) return sum;
  return {std::sqrt(sum.raw), std::sqrt(sum.clamped), sum.missing, 0};
}

// One shard of a row, from its replicas, ready for `add`.
FASTCLIP_HOST_DEVICE inline Row shard_of(const Row* tables, const Grid& grid, int row, int shard) {
  const int sharded = grid.sharded_dims(row), replicas = grid.ranks_along(~sharded);
  double raw = 0, clamped = 0, least = kInfinity, low = kInfinity, high = 0;
  bool conflict = false;
  for (int replica = 0; replica < replicas; ++replica) {
    const Row own = tables[grid.rank_of(sharded, shard, replica) * grid.rows + row];
    raw = larger(raw, own.raw), clamped = larger(clamped, own.clamped);
    conflict |= own.missing != own.missing || own.partial != tables[row].partial;
    least = std::fmin(least, own.missing);
    if (own.raw != 0) low = std::fmin(low, own.missing), high = std::fmax(high, own.missing);
  }
  conflict |= least > 0 && low < high;
  const double missing = conflict ? NAN : least > 0 ? std::fmax(high, least) : 0;
  if (grid.order == Order::l2) return {raw * raw, clamped * clamped, missing, 0};
  return {raw, clamped, missing, 0};
}

}  // namespace fastclip::ranks
