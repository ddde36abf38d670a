// The first launch of a clip: each block leaves one float64 partial sum.
#pragma once

#include "cuda/block.cuh"
#include "cuda/scaling.cuh"

namespace fastclip::cuda {

// Before and after the clamp: a sum of magnitudes or of squares, or the largest magnitude.
template <class F>
struct alignas(2 * sizeof(F)) Partial {
  F raw, clamped;
};

template <class F>
__device__ __forceinline__ Partial<F> join(Order order, Partial<F> a, Partial<F> b) {
  if (order == Order::inf) return {max_or_nan(a.raw, b.raw), max_or_nan(a.clamped, b.clamped)};
  return {a.raw + b.raw, a.clamped + b.clamped};
}

template <Order kOrder, class F>
__device__ __forceinline__ F with_term(F sum, F x) {
  if (kOrder == Order::l2) return std::fma(x, x, sum);
  return kOrder == Order::l1 ? sum + std::fabs(x) : max_or_nan(sum, std::fabs(x));
}

// A term meets at most 11 roundings of 2^-24 here, and only float64 ones later: under 1e-6 for any
// input. A NaN reaches `raw` alone.
template <Order kOrder, bool kClamps, class T, class F>
__device__ __forceinline__ Partial<F> sum_of(const Share<T>& share, Coefficients<F> scaling) {
  Partial<F> total{};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    Partial<F> sum{};
#pragma unroll
    for (int j = 0; j < kPerVector<T>; ++j) {
      const F x = scaling.unscaled(share.packs[i][j]);
      sum.raw = with_term<kOrder>(sum.raw, x);
      if (kClamps)
        sum.clamped = with_term<kOrder>(sum.clamped, std::fmin(std::fabs(x), scaling.clip_value));
    }
    total = i == 0 ? sum : join(kOrder, total, sum);
  }
  return {total.raw, kClamps ? total.clamped : total.raw};
}

template <Order kOrder, class T, class F>
__device__ __forceinline__ void add_share(Partial<double>& total, const Share<T>& share,
                                          Coefficients<F> scaling) {
  const Partial<F> sum = scaling.clip_value < F(kInfinity) ? sum_of<kOrder, true>(share, scaling)
                                                           : sum_of<kOrder, false>(share, scaling);
  const bool out_of_range =
      !(sum.raw < F(kInfinity)) || (kOrder == Order::l2 && share.underflowed(sum.clamped));
  if (!out_of_range) total = join<double>(kOrder, total, {sum.raw, sum.clamped});
  share.one_by_one(out_of_range, [&](F element) {
    const F x = scaling.unscaled(element);
    total = {with_term<kOrder, double>(total.raw, x),
             with_term<kOrder, double>(total.clamped, scaling.clamped(x))};
  });
}

// A step count as the first launch found it. The second reads this copy, so one of its blocks may
// write the count itself while the others still need the old one.
struct Count {
  float* at;
  float before;  // Negative if `at` is null.
};

// The first `filled` partials hold what earlier tables of the same list came to. With `counts`,
// the table's destinations are the step counts to copy there.
template <Order kOrder, int kCapacity>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    reduce_kernel(const Table<kCapacity> __grid_constant__ table,
                  const Request __grid_constant__ request, Partial<double>* partials,
                  unsigned filled, Count* counts) {
  __shared__ SharedScaling scaling;
  if (threadIdx.x == 0) scaling.set(unscale_and_clamp(request));
  __syncthreads();

  Partial<double> total{};
  int tensor = 0;
  for (uint32_t index = blockIdx.x; index < table.chunks(); index += gridDim.x) {
    tensor = table.tensor_of(index, tensor);
    with_type(table.dtypes[tensor].src, [&](auto type) {
      using T = decltype(type);
      const Share<T> share(table.slots[tensor].src, table.template chunk<T>(tensor, index));
      add_share<kOrder>(total, share, scaling.into<T>(table.dtypes[tensor].dst));
    });
    if (counts && index == table.starts[tensor] && threadIdx.x == 0) {
      auto* at = static_cast<float*>(table.slots[tensor].dst);
      counts[tensor] = {at, at ? *at : -1};
    }
  }
  total = join_block(total, [](auto a, auto b) { return join(kOrder, a, b); });
  if (threadIdx.x == 0) {
    partials[blockIdx.x] = blockIdx.x < filled ? join(kOrder, partials[blockIdx.x], total) : total;
  }
}

}  // namespace fastclip::cuda
