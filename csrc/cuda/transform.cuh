// The second launch of a clip: unscale, clamp and multiply, in place or into another dtype.
#pragma once

#include "cuda/decide.cuh"

namespace fastclip::cuda {

// Maps `numel` elements, a whole number of packs. The wider dtype moves 16 bytes a thread, so that
// on both sides a warp's accesses are contiguous.
template <class S, class D, class F>
__device__ __forceinline__ void map_packs(const S* src, D* dst, int numel,
                                          Coefficients<F> scaling) {
  constexpr int kCount = kPerVector<S> < kPerVector<D> ? kPerVector<S> : kPerVector<D>;
  constexpr int kPacks = kLoads * kPerVector<S> / kCount, kStride = kThreads * kCount;
  const int first = threadIdx.x * kCount;
  if (first >= numel) return;
  src += first, dst += first, numel -= first;

  // All the loads come first: the compiler may not move one past a store that could alias it.
  Pack<S, kCount> in[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    in[i] = i * kStride < numel ? Pack<S, kCount>::load(src + i * kStride) : Pack<S, kCount>{};
  }
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    Pack<D, kCount> out;
#pragma unroll
    for (int j = 0; j < kCount; j += 2) out.set_pair(j, scaling(in[i][j]), scaling(in[i][j + 1]));
    if (i * kStride < numel) out.store(dst + i * kStride);
  }
}

// For a copy whose two sides are aligned differently.
template <class S, class D, class F>
__device__ __forceinline__ void map_elements(const S* src, D* dst, int numel,
                                             Coefficients<F> scaling) {
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (int first = threadIdx.x; first < numel; first += kInFlight * kThreads) {
    S in[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      in[i] = first + i * kThreads < numel ? src[first + i * kThreads] : S{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const D out = round_to<D>(scaling(value_of(in[i])));
      if (first + i * kThreads < numel) dst[first + i * kThreads] = out;
    }
  }
}

template <class S, class D, class F>
__device__ __forceinline__ void map_chunk(const S* src, D* dst, Chunk chunk,
                                          Coefficients<F> scaling) {
  constexpr int kStoreBytes = sizeof(D) < sizeof(S) ? kVectorBytes / 2 : kVectorBytes;
  const int numel = chunk.vectors * kPerVector<S>;
  if (std::is_same_v<S, D> || reinterpret_cast<uintptr_t>(dst + chunk.first) % kStoreBytes == 0) {
    map_packs(src + chunk.first, dst + chunk.first, numel, scaling);
  } else {
    map_elements(src + chunk.first, dst + chunk.first, numel, scaling);
  }
  if (chunk.edge >= 0) dst[chunk.edge] = round_to<D>(scaling(value_of(src[chunk.edge])));
}

template <int kCapacity>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    transform_kernel(const Table<kCapacity> __grid_constant__ table,
                     const Decision __grid_constant__ decision, bool publishes) {
  __shared__ SharedScaling scaling;
  const Scaling decided = decide(decision, publishes).scaling;
  if (threadIdx.x == 0) scaling.set(decided);
  __syncthreads();
  if (scaling.is_identity && !table.copies) return;

  int tensor = 0;
  for (uint32_t done = blockIdx.x; done < table.chunks(); done += gridDim.x) {
    // Backwards, because the first launch has just left the last chunks in L2.
    const uint32_t index = table.chunks() - 1 - done;
    tensor = table.tensor_of(index, tensor);
    const auto dtypes = table.dtypes[tensor];
    if (scaling.is_identity && dtypes.src == dtypes.dst) continue;
    with_type(dtypes.src, [&](auto source) {
      using S = decltype(source);
      const Chunk chunk = table.template chunk<S>(tensor, index);
      const auto into = [&](auto destination) {
        map_chunk(static_cast<const S*>(table.slots[tensor].src),
                  static_cast<decltype(destination)*>(table.slots[tensor].dst), chunk,
                  scaling.into<S>(dtypes.dst));
      };
      if (dtypes.dst == dtypes.src) {
        into(source);
      } else if constexpr (sizeof(S) == 2) {
        into(float{});
      } else if constexpr (sizeof(S) == 4) {
        dtypes.dst == DType::float16 ? into(Half{}) : into(BFloat{});
      }
    });
  }
}

}  // namespace fastclip::cuda
