// An optimizer's step, for the CPU and CUDA alike: a rule, applied to tensors in some storage.
#pragma once

#include <cmath>
#include <vector>

#include "rules/all.h"
#include "storage.h"

namespace fastclip {

// Where a gradient goes. The tensors are laid out as the gradient is, and those that are not in use
// are null. The gradient has the weight's dtype, or may be float32 unless the form is plain.
struct Parameter {
  void* weight;
  void* extra;  // The master copy, or the remainder.
  void* slots[kMaxSlots];
  uint8_t* scales;  // For each block, one for each of the rule's slots.
  float* steps;     // How many were taken before this one.
  DType dtype;
  Form form;
  uint32_t group;
  uint32_t place;  // Among all of the optimizer's parameters.
};

// A parameter for each entry, or none for a list that is written in place. No two weights overlap.
// If an entry has a destination, which is then its source, the unscaled gradient is written there.
struct Updates {
  std::vector<Parameter> parameters;
  std::vector<Options> groups;
  int rule = 0;

  bool any() const { return !parameters.empty(); }
};

// `steps` is negative if they are not counted.
template <class Rule>
FASTCLIP_HOST_DEVICE void set_pace(Pace<double>& pace, const Options& options, double lr,
                                   double steps, double roughness, Scaling scaling) {
  pace.inv_scale = scaling.inv_scale, pace.clip_value = scaling.clip_value;
  pace.factor = options.maximize ? -scaling.factor : scaling.factor;
  pace.roughness = roughness, pace.slots = options.slots;
  pace.decay = options.weight_decay;
  Rule::pace(pace, options, lr, steps);
  pace.rescales = scaling.inv_scale != 1 || scaling.clip_value != kInfinity;
  pace.decays = pace.decay != 0;
}

FASTCLIP_HOST_DEVICE inline Pace<float> narrowed(const Pace<double>& p) {
  // A NaN's low bits would reach the weights, and a rounding could carry them into a number.
  const auto f = [](double x) { return x == x ? float(x) : NAN; };
  Pace<float> pace{f(p.inv_scale), f(p.clip_value), f(p.factor), f(p.decay), f(p.roughness), {},
                   p.slots,        p.rescales,      p.decays};
  for (int i = 0; i < kPaceNumbers; ++i) pace.own[i] = f(p.own[i]);
  return pace;
}

template <class Rule, class F>
FASTCLIP_ALWAYS_INLINE bool uses(int slot, const Pace<F>& pace) {
  return (Rule::kAlways | pace.slots) >> slot & 1;
}

template <class Rule, class Math, class V, class F>
FASTCLIP_ALWAYS_INLINE void clip_and_advance(Element<V>& x, const Pace<F>& pace) {
  // Two products, because a large loss scale times a small factor leaves float32's range.
  if (pace.rescales) x.grad = Math::clamp(x.grad * pace.inv_scale, pace.clip_value);
  x.grad = x.grad * pace.factor;
  if (pace.decays) x.grad = x.grad + x.weight * pace.decay;
  Rule::template advance<Math>(x, pace);
}

template <int kValue>
struct Index {
  static constexpr int value = kValue;
};

// Calls `visit` with the Index of each slot in use.
template <class Rule, int kFrom = 0, class F, class Visit>
FASTCLIP_ALWAYS_INLINE void for_each_slot(const Pace<F>& pace, Visit visit) {
  if constexpr (kFrom < Rule::kSlots) {
    if (uses<Rule>(kFrom, pace)) visit(Index<kFrom>{});
    for_each_slot<Rule, kFrom + 1>(pace, visit);
  }
}

}  // namespace fastclip
