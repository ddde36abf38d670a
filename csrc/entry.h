// What every kernel works on: a list of flat runs of real numbers.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FASTCLIP_HOST_DEVICE __host__ __device__
#define FASTCLIP_ALWAYS_INLINE __device__ __forceinline__
#else
#define FASTCLIP_HOST_DEVICE
#define FASTCLIP_ALWAYS_INLINE inline __attribute__((always_inline))
#endif

namespace fastclip {

enum class DType : uint8_t { float16, bfloat16, float32, float64 };
constexpr int kDTypes = 4;

FASTCLIP_HOST_DEVICE constexpr int64_t item_size(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

enum class Order : uint8_t { l1, l2, inf };

// One dense tensor, in memory order; a complex one has two elements for each of its own.
// Either `dst == src`, or one side is float32 and the other has 16 bits. Both pointers are
// aligned to their element, and may be null when `numel` is 0. In a list that is written, no two
// destinations overlap. One that is only read uses `dst_dtype` to round the clamp, and not `dst`.
struct Entry {
  const void* src;
  void* dst;
  int64_t numel;
  DType src_dtype;
  DType dst_dtype;
};

}  // namespace fastclip
