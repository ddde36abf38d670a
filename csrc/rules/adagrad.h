#pragma once

#include "rules/rule.h"

namespace fastclip {

struct Adagrad {
  static constexpr const char* kName = "adagrad";
  enum Option { kLrDecay, kEpsilon, kFirstSum, kOptions };
  enum Slot { kSum, kSlots };
  enum Number { kEps, kRate };
  static constexpr int kAlways = 1 << kSum, kSquares = 1 << kSum;

  static FASTCLIP_HOST_DEVICE void pace(Pace<double>& pace, const Options& options, double lr,
                                        double steps) {
    double* p = pace.own;
    p[kEps] = options.own[kEpsilon];
    p[kRate] = lr / (1 + steps * options.own[kLrDecay]);
  }

  template <class Math, class V, class F>
  static FASTCLIP_ALWAYS_INLINE void advance(Element<V>& x, const Pace<F>& pace) {
    const F* p = pace.own;
    const V grad = x.grad;
    const V sum = x.slots[kSum] = x.slots[kSum] + grad * grad;
    x.weight = x.weight - grad / (Math::sqrt(sum) + p[kEps]) * p[kRate];
  }
};

}  // namespace fastclip
