// An optimizer's step, for the CPU and CUDA alike. fastclip/_backends/reference_update.py says the
// same in Python.
#pragma once

#include <vector>

#include "verdict.h"

namespace fastclip {

// A parameter group's options.
struct Group {
  Scalar lr{0};
  double beta1 = 0, beta2 = 0;  // SGD's momentum and dampening.
  double eps = 0, weight_decay = 0;
  bool adam = false, maximize = false, decoupled = false, nesterov = false;
};

// Where a gradient goes. The tensors are laid out as the gradient is, and those that the rule does
// not use are null. With `master`, the weight has 16 bits, its state is float32, and its gradient
// may be either. Otherwise they all have the weight's dtype.
struct Slot {
  void* weight;
  void* first;    // Adam's mean, or SGD's momentum.
  void* second;   // Adam's mean square.
  void* largest;  // amsgrad's largest mean square.
  float* master;
  float* steps;  // How many were taken before this one.
  DType dtype;
  uint32_t group;
};

// A slot for each entry, or none for a list that is written in place. No two weights overlap.
struct Updates {
  std::vector<Slot> slots;
  std::vector<Group> groups;
};

// What one tensor's elements share in one step.
template <class F>
struct Pace {
  F inv_scale, clip_value, factor;
  F decay, shrink;  // Weight decay: added to the gradient, or multiplying the weight.
  F keep1, take1, keep2, take2;
  F rate, inv_root_bias, eps;
  bool momentum, nesterov, amsgrad;
};

// By squaring, since libraries' pow differ in the last bits and a GPU's is long.
FASTCLIP_HOST_DEVICE inline double power(double base, double exponent) {
  double result = 1;
  const double capped = std::fmin(std::fmax(exponent, 0.0), 1e18);
  for (auto bits = static_cast<uint64_t>(capped); bits; bits >>= 1, base *= base) {
    if (bits & 1) result *= base;
  }
  return result;
}

// `steps` is negative if the slot does not count them.
FASTCLIP_HOST_DEVICE inline Pace<double> pace_of(const Group& group, double lr, double steps,
                                                 bool amsgrad, Scaling scaling) {
  Pace<double> pace{};
  pace.inv_scale = scaling.inv_scale, pace.clip_value = scaling.clip_value;
  pace.factor = group.maximize ? -scaling.factor : scaling.factor;
  pace.decay = group.decoupled ? 0 : group.weight_decay;
  pace.shrink = group.decoupled ? 1 - lr * group.weight_decay : 1;
  pace.keep1 = group.beta1;
  if (group.adam) {
    pace.take1 = 1 - group.beta1, pace.keep2 = group.beta2, pace.take2 = 1 - group.beta2;
    pace.rate = lr / (1 - power(group.beta1, steps + 1));
    pace.inv_root_bias = 1 / std::sqrt(1 - power(group.beta2, steps + 1));
    pace.eps = group.eps, pace.amsgrad = amsgrad;
  } else {
    pace.take1 = steps == 0 ? 1 : 1 - group.beta2;  // The first gradient is not dampened.
    pace.rate = lr, pace.momentum = group.beta1 != 0, pace.nesterov = group.nesterov;
  }
  return pace;
}

FASTCLIP_HOST_DEVICE inline Pace<float> narrowed(const Pace<double>& p) {
  using F = float;
  return {F(p.inv_scale),     F(p.clip_value), F(p.factor), F(p.decay), F(p.shrink),
          F(p.keep1),         F(p.take1),      F(p.keep2),  F(p.take2), F(p.rate),
          F(p.inv_root_bias), F(p.eps),        p.momentum,  p.nesterov, p.amsgrad};
}

// One element's values, or a vector of elements'.
template <class V>
struct Element {
  V grad, weight, first, second, largest;
};

// `Math` has clamp(x, limit), max(a, b) and sqrt(x) for V, which all keep NaN.
template <bool kAdam, class Math, class V, class F>
FASTCLIP_ALWAYS_INLINE void advance(Element<V>& x, const Pace<F>& pace) {
  // Two products, because a large loss scale times a small factor leaves float32's range.
  V grad = Math::clamp(x.grad * pace.inv_scale, pace.clip_value) * pace.factor;
  if (pace.decay != 0) grad = grad + x.weight * pace.decay;
  x.first = x.first * pace.keep1 + grad * pace.take1;
  if constexpr (kAdam) {
    x.second = x.second * pace.keep2 + grad * pace.take2 * grad;
    x.largest = pace.amsgrad ? Math::max(x.largest, x.second) : x.second;
    const V direction = x.first / (Math::sqrt(x.largest) * pace.inv_root_bias + pace.eps);
    x.weight = x.weight * pace.shrink - direction * pace.rate;
  } else {
    if (pace.momentum) grad = pace.nesterov ? grad + x.first * pace.keep1 : x.first;
    x.weight = x.weight - grad * pace.rate;
  }
}

}  // namespace fastclip
