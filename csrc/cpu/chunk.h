// The inner loops: the primitives on one run of elements, indexed by dtype.
#pragma once

#include "cpu/isa.h"
#include "update.h"

namespace fastclip {

// 16K float32 elements stay in L2 for the rare second look, and take long enough that the call
// around them is free.
constexpr int64_t kChunk = 16384;

// A run is read at several places at once, since the hardware prefetches only a little ahead of
// each. Eight streams draw a quarter more from memory than one,
// if they are long, so large lists have longer chunks. Within the caches, two are the fastest.
constexpr int kStreams = 2, kLongStreams = 8;
constexpr int64_t kLongChunkBytes = 256 << 10;

// Of the unscaled elements, before and after the clamp: the sum of magnitudes (L1), the sum of
// squares (L2) or the largest magnitude (inf).
struct Sums {
  double raw = 0;
  double clamped = 0;
};

// `min` and `max` are NaN if any element is.
struct Stats {
  double sum_of_squares = 0;
  double min = kInfinity;
  double max = -kInfinity;
  double zeros = 0;
  double nonfinite = 0;
};

// `scaling.clip_value` has been through `round`. To reduce, `numel` must be from 1 to a long chunk.
struct ReduceKernels {
  Sums (*reduce[kDTypes])(const void* src, int64_t numel, Order order, const Scaling& scaling);
  Stats (*stats[kDTypes])(const void* src, int64_t numel);
};

struct TransformKernels {
  // By source, then destination; null for the pairs that an Entry cannot have.
  void (*transform[kDTypes][kDTypes])(const void* src, void* dst, int64_t numel,
                                      const Scaling& scaling);
  // The nearest value of the dtype.
  double (*round[kDTypes])(double x);
};

// Part of a Parameter and of its gradient: whole packs, or whole blocks if it is coded.
struct Stretch {
  const void* grad;
  void *weight, *extra, *slots[kMaxSlots];
  uint8_t* scales;
  int64_t numel;
  uint32_t stream;  // Where its random bits start.
  bool wide_grad;   // Whether a 16-bit weight has a float32 gradient.
  // For one coded block: a bit for each element whose slots keep their values.
  uint32_t resting = 0;
};

template <class F>
using UpdateKernel = void (*)(const Stretch&, const Pace<F>&);

struct UpdateKernels {
  UpdateKernel<float> (*narrow)(int rule, DType weight, Form form);
  UpdateKernel<double> (*wide)(int rule);  // For float64 weights.
  int pack;                                // It divides kBlock.
};

FASTCLIP_DECLARE_KERNELS(UpdateKernels, update_kernels)
FASTCLIP_DECLARE_KERNELS(ReduceKernels, reduce_kernels)
FASTCLIP_DECLARE_KERNELS(TransformKernels, transform_kernels)

}  // namespace fastclip
