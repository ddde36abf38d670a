// The verdict as a launch of its own, of one block: when nothing is written, when the norms come
// from elsewhere, and under a threshold, whose history no other block may be reading as it moves.
#pragma once

#include "cuda/decide.cuh"
#include "threshold.h"

namespace fastclip::cuda {

// Gives every thread the value of thread 0.
template <class Value>
__device__ __forceinline__ Value broadcast(Value value) {
  struct Fields {
    double at[sizeof(Value) / sizeof(double)];
  };
  __shared__ Fields shared;
  if (threadIdx.x == 0) shared = bit_cast<Fields>(value);
  __syncthreads();
  value = bit_cast<Value>(shared);
  __syncthreads();
  return value;
}

// The `rank`-th smallest of a history, for all threads together. Each round halves the range of
// bit patterns, and moves one of its ends to a number in the history: about 10 rounds for 100.
struct Ranked {
  struct Sides {
    double count_below, largest_below, smallest_above;
  };

  __device__ double operator()(const Threshold& threshold, int64_t rank) const {
    double low = 0, high = kInfinity;
    while (low < high) {
      const auto middle =
          bit_cast<double>((bit_cast<uint64_t>(low) + bit_cast<uint64_t>(high)) / 2);
      const auto add = [](Sides a, Sides b) {
        return Sides{a.count_below + b.count_below, std::fmax(a.largest_below, b.largest_below),
                     std::fmin(a.smallest_above, b.smallest_above)};
      };
      Sides sides{0, low, high};
      for (int64_t i = threadIdx.x; i < threshold.length; i += kThreads) {
        const double x = threshold.history[i];
        sides = add(sides, x <= middle ? Sides{1, x, high} : Sides{0, low, x});
      }
      sides = broadcast(join_block(sides, add));
      if (sides.count_below > static_cast<double>(rank)) {
        high = sides.largest_below;
      } else {
        low = sides.smallest_above;
      }
    }
    return low;
  }
};

struct ForEach {
  template <class Write>
  __device__ void operator()(int64_t n, Write write) const {
    __syncthreads();  // Every thread has read what is about to be written.
    for (int64_t i = threadIdx.x; i < n; i += kThreads) write(i);
    __syncthreads();
  }
};

// Gives the limit, then adds the norm to the history. Every thread must call it.
__device__ __forceinline__ double follow(const Threshold& threshold, double norm, bool found_inf) {
  const double limit = limit_of(threshold, norm, Ranked{});
  __syncthreads();  // Every thread has read the history.
  if (!is_recorded(norm, found_inf)) return limit;
  if (threshold.is_zscore) {
    record_zscore(threshold, norm, Ranked{}, ForEach{});
    return limit;
  }
  for (int64_t tile = 0; tile < threshold.length; tile += kThreads) {
    const int64_t i = tile + threadIdx.x;
    const double next = i + 1 < threshold.length ? threshold.history[i + 1] : norm;
    __syncthreads();
    if (i < threshold.length) threshold.history[i] = next;
  }
  return limit;
}

// The norms are `given`, or else those of the decision's partials.
__global__ void __launch_bounds__(kThreads, 1)
    judge_kernel(const Decision __grid_constant__ decision,
                 const Thresholds __grid_constant__ thresholds, const Norms* given) {
  const Request& request = decision.request;
  Norms norms = given ? *given : measured(decision);
  if (thresholds.any()) norms = broadcast(norms);
  const double norm = total_norm_of(norms, request.wide);
  const bool found_inf = finds_inf(request, norm, Read{});
  double max_norm = read(request.max_norm), skip_above = read(request.skip_above);
  if (thresholds.max_norm.history) max_norm = follow(thresholds.max_norm, norm, found_inf);
  if (thresholds.skip_above.history) skip_above = follow(thresholds.skip_above, norm, found_inf);
  if (threadIdx.x == 0) {
    publish(decision, norms, verdict_on(request, norm, max_norm, skip_above, Read{}));
  }
}

}  // namespace fastclip::cuda
