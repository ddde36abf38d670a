// The four dtypes: converting them, and moving several at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "cuda/table.cuh"
#include "storage.h"
#include "verdict.h"

namespace fastclip::cuda {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `visit` with a value of the dtype.
template <class Visit>
__device__ __forceinline__ void with_type(DType dtype, Visit visit) {
  if (dtype == DType::float32) {
    visit(float{});
  } else if (dtype == DType::bfloat16) {
    visit(BFloat{});
  } else if (dtype == DType::float16) {
    visit(Half{});
  } else {
    visit(double{});
  }
}

__device__ __forceinline__ float value_of(Half x) { return __half2float(bit_cast<__half>(x)); }
__device__ __forceinline__ float value_of(BFloat x) {
  return bit_cast<float>(static_cast<uint32_t>(x.bits) << 16);
}
__device__ __forceinline__ float value_of(float x) { return x; }
__device__ __forceinline__ double value_of(double x) { return x; }

template <class T>
__device__ __forceinline__ T round_to(Compute<T> x) {
  if constexpr (std::is_same_v<T, Half>) {
    return bit_cast<Half>(__float2half_rn(x));
  } else if constexpr (std::is_same_v<T, BFloat>) {
    return bit_cast<BFloat>(__float2bfloat16_rn(x));
  } else {
    return x;
  }
}

template <class T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

// Neighbouring elements that one instruction loads or stores. They stay in whole words until they
// are used: as an array of 16-bit values, each would take a register.
template <class T, int kCount = kPerVector<T>>
struct Pack {
  static constexpr int kBytes = kCount * sizeof(T);
  static constexpr int kWords = kBytes / 4;
  using Bits = std::conditional_t<kBytes == 16, uint4, uint2>;

  uint32_t words[kWords];

  static __device__ __forceinline__ Pack load(const T* from) {
    const Bits bits = *reinterpret_cast<const Bits*>(from);
    return bit_cast<Pack>(bits);
  }

  // An ordinary store, but one that nvcc cannot split into words, as it does some assignments.
  __device__ __forceinline__ void store(T* to) const {
    __stwb(reinterpret_cast<Bits*>(to), bit_cast<Bits>(*this));
  }

  __device__ __forceinline__ Compute<T> operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      return value_of(T{static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)});
    } else if constexpr (sizeof(T) == 4) {
      return bit_cast<float>(words[i]);
    } else {
      return bit_cast<double>(uint2{words[2 * i], words[2 * i + 1]});
    }
  }

  // Sets elements `i` and `i + 1`, for an even `i`. One instruction rounds two 16-bit values.
  __device__ __forceinline__ void set_pair(int i, Compute<T> a, Compute<T> b) {
    if constexpr (std::is_same_v<T, Half>) {
      words[i / 2] = bit_cast<uint32_t>(__floats2half2_rn(a, b));
    } else if constexpr (std::is_same_v<T, BFloat>) {
      words[i / 2] = bit_cast<uint32_t>(__floats2bfloat162_rn(a, b));
    } else {
      const T pair[] = {a, b};
      memcpy(words + i * sizeof(T) / 4, pair, sizeof pair);
    }
  }
};

// A thread's vectors of a chunk, all requested before any is used. Those past the end are zeros.
template <class T>
struct Share {
  // A float32 sum above this lost nothing that counts to underflow: 32 times 1e-45 at most.
  static constexpr float kSmallestSafeSum = 1e-30f;

  const T* src;
  Chunk chunk;
  Pack<T> packs[kLoads];

  __device__ __forceinline__ Share(const void* tensor, Chunk where)
      : src(static_cast<const T*>(tensor)), chunk(where) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) packs[i] = has(i) ? Pack<T>::load(vector(i)) : Pack<T>{};
  }

  __device__ __forceinline__ bool has(int i) const {
    return i * kThreads + static_cast<int>(threadIdx.x) < chunk.vectors;
  }

  __device__ __forceinline__ const T* vector(int i) const {
    return src + chunk.first + threadIdx.x * kPerVector<T> + i * kThreads * kPerVector<T>;
  }

  // Whether `sum`, of these elements' squares, may have lost some. Zeros are too common (unused
  // embedding rows, LoRA's first step) to be given a second look.
  __device__ __forceinline__ bool underflowed(Compute<T> sum) const {
    if (std::is_same_v<T, double> || sum >= kSmallestSafeSum) return false;
    uint32_t any = 0;
#pragma unroll
    for (int i = 0; i < kLoads * 4; ++i) any |= packs[i / 4].words[i % 4];
    return (any & (sizeof(T) == 2 ? 0x7fff7fff : 0x7fffffff)) != 0;
  }

  // The slow way: calls `visit` with the edge element and, if `all`, with those of the vectors.
  // They are read again because a loop over the registers would have to be unrolled.
  template <class Visit>
  __device__ __forceinline__ void one_by_one(bool all, Visit visit) const {
    if (chunk.edge >= 0) visit(value_of(src[chunk.edge]));
    if (!all) return;
#pragma unroll 1
    for (int i = 0; i < kLoads * kPerVector<T> && has(i / kPerVector<T>); ++i) {
      visit(value_of(vector(i / kPerVector<T>)[i % kPerVector<T>]));
    }
  }
};

}  // namespace fastclip::cuda
