#pragma once

#include "rules/rule.h"

namespace fastclip {

struct RmsProp {
  static constexpr const char* kName = "rmsprop";
  enum Option { kAlpha, kEpsilon, kMomentum, kCentered, kOptions };
  enum Slot { kSquare, kBuffer, kMean, kSlots };
  enum Number { kKeep, kTake, kEps, kCarry, kRate };
  static constexpr int kAlways = 1 << kSquare, kSquares = 1 << kSquare;

  static FASTCLIP_HOST_DEVICE void pace(Pace<double>& pace, const Options& options, double lr,
                                        double) {
    double* p = pace.own;
    p[kEps] = options.own[kEpsilon];
    p[kKeep] = options.own[kAlpha], p[kTake] = 1 - options.own[kAlpha];
    p[kCarry] = options.own[kMomentum], p[kRate] = lr;
  }

  template <class Math, class V, class F>
  static FASTCLIP_ALWAYS_INLINE void advance(Element<V>& x, const Pace<F>& pace) {
    const F* p = pace.own;
    const V grad = x.grad;
    V square = x.slots[kSquare] = x.slots[kSquare] * p[kKeep] + grad * p[kTake] * grad;
    const V mean = x.slots[kMean] = x.slots[kMean] * p[kKeep] + grad * p[kTake];
    if (pace.slots >> kMean & 1) square = Math::max(square - mean * mean, square * pace.roughness);
    V direction = grad / (Math::sqrt(square) + p[kEps]);
    if (pace.slots >> kBuffer & 1) direction = x.slots[kBuffer] * p[kCarry] + direction;
    x.slots[kBuffer] = direction;
    x.weight = x.weight - direction * p[kRate];
  }
};

}  // namespace fastclip
