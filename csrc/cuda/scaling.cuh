// A Scaling as the kernels hold it. One thread works it out for its block: on most GPUs float64 is
// too slow for every thread to divide in it.
#pragma once

#include "cuda/element.cuh"
#include "cuda/gpu.h"

namespace fastclip::cuda {

__device__ __forceinline__ double read(const Scalar& scalar) {
  double value = scalar.value;
  if (scalar.is_bool) {
    value = *static_cast<const uint8_t*>(scalar.data) != 0;
  } else if (scalar.data) {
    with_type(scalar.dtype, [&](auto type) {
      value = value_of(*static_cast<const decltype(type)*>(scalar.data));
    });
  }
  return value;
}

__device__ __forceinline__ Scaling unscale_and_clamp(const Request& request) {
  return {inverse_scale(read(request.scale)), request.clip_value, 1};
}

template <class F>
struct Coefficients {
  F inv_scale, clip_value, factor;

  __device__ __forceinline__ F unscaled(F x) const { return x * inv_scale; }
  __device__ __forceinline__ F clamped(F x) const {
    return std::fabs(x) > clip_value ? std::copysign(clip_value, x) : x;
  }
  __device__ __forceinline__ F operator()(F x) const { return clamped(unscaled(x)) * factor; }
};

struct SharedScaling {
  Coefficients<double> wide;
  Coefficients<float>
      narrow[kDTypes - 1];  // By the destination's dtype, which rounds the clip_value.
  bool is_identity;

  __device__ __forceinline__ void set(Scaling scaling) {
    const auto inv_scale = static_cast<float>(scaling.inv_scale);
    const auto clip_value = static_cast<float>(scaling.clip_value),
               factor = static_cast<float>(scaling.factor);
    wide = {scaling.inv_scale, scaling.clip_value, scaling.factor};
    narrow[int(DType::float16)] = {inv_scale, value_of(round_to<Half>(clip_value)), factor};
    narrow[int(DType::bfloat16)] = {inv_scale, value_of(round_to<BFloat>(clip_value)), factor};
    narrow[int(DType::float32)] = {inv_scale, clip_value, factor};
    is_identity = scaling.is_identity();
  }

  template <class Source>
  __device__ __forceinline__ Coefficients<Compute<Source>> into(DType destination) const {
    if constexpr (std::is_same_v<Source, double>) {
      return wide;
    } else {
      return narrow[static_cast<int>(destination)];
    }
  }
};

}  // namespace fastclip::cuda
