#pragma once

#include "rules/rule.h"

namespace fastclip {

struct Adam {
  static constexpr const char* kName = "adam";
  enum Option { kBeta1, kBeta2, kEpsilon, kAmsgrad, kDecoupled, kOptions };
  enum Slot { kMean, kSquare, kLargest, kSlots };
  enum Number { kShrink, kKeep1, kTake1, kKeep2, kTake2, kRate, kInvRootBias, kEps };
  static constexpr int kAlways = 1 << kMean | 1 << kSquare, kSquares = 1 << kSquare | 1 << kLargest;

  static FASTCLIP_HOST_DEVICE void pace(Pace<double>& pace, const Options& options, double lr,
                                        double steps) {
    double* p = pace.own;
    const double beta1 = options.own[kBeta1], beta2 = options.own[kBeta2];
    const bool decoupled = options.own[kDecoupled] != 0;
    if (decoupled) pace.decay = 0;
    p[kShrink] = decoupled ? 1 - lr * options.weight_decay : 1;
    p[kKeep1] = beta1, p[kTake1] = 1 - beta1, p[kKeep2] = beta2, p[kTake2] = 1 - beta2;
    p[kRate] = lr / (1 - power(beta1, steps + 1));
    p[kInvRootBias] = 1 / std::sqrt(1 - power(beta2, steps + 1));
    p[kEps] = options.own[kEpsilon];
  }

  template <class Math, class V, class F>
  static FASTCLIP_ALWAYS_INLINE void advance(Element<V>& x, const Pace<F>& pace) {
    const F* p = pace.own;
    const V grad = x.grad;
    const V mean = x.slots[kMean] = x.slots[kMean] * p[kKeep1] + grad * p[kTake1];
    V square = x.slots[kSquare] = x.slots[kSquare] * p[kKeep2] + grad * p[kTake2] * grad;
    if (pace.slots >> kLargest & 1) square = Math::max(x.slots[kLargest], square);
    x.slots[kLargest] = square;
    const V direction = mean / (Math::sqrt(square) * p[kInvRootBias] + p[kEps]);
    x.weight = x.weight * p[kShrink] - direction * p[kRate];
  }
};

}  // namespace fastclip
