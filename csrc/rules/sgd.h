#pragma once

#include "rules/rule.h"

namespace fastclip {

struct Sgd {
  static constexpr const char* kName = "sgd";
  enum Option { kMomentum, kDampening, kNesterov, kOptions };
  enum Slot { kBuffer, kSlots };
  enum Number { kKeep, kTake, kLooksAhead, kRate };
  static constexpr int kAlways = 0, kSquares = 0;

  static FASTCLIP_HOST_DEVICE void pace(Pace<double>& pace, const Options& options, double lr,
                                        double steps) {
    double* p = pace.own;
    p[kKeep] = options.own[kMomentum];
    p[kTake] = steps == 0 ? 1 : 1 - options.own[kDampening];  // The first gradient is not dampened.
    p[kLooksAhead] = options.own[kNesterov], p[kRate] = lr;
  }

  template <class Math, class V, class F>
  static FASTCLIP_ALWAYS_INLINE void advance(Element<V>& x, const Pace<F>& pace) {
    const F* p = pace.own;
    V direction = x.grad;
    const V buffer = x.slots[kBuffer] = x.slots[kBuffer] * p[kKeep] + direction * p[kTake];
    if (pace.slots) direction = p[kLooksAhead] != 0 ? direction + buffer * p[kKeep] : buffer;
    x.weight = x.weight - direction * p[kRate];
  }
};

}  // namespace fastclip
