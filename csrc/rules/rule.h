// What the rules share, on the CPU and CUDA alike.
//
// A rule is a struct whose options and slots are in the order that fastclip/_rules/ declares:
//   kName, kSlots
//   kAlways, kSquares   a bit for each slot that every group uses, and that is never negative
//   pace                fills Pace::own, once for each tensor and step, in float64
//   advance             the new weight and slots of one element, or of a vector of elements
// `advance` never sees how its numbers are stored. Its `Math` has clamp(x, limit), max(a, b) and
// sqrt(x) for V, which all keep NaN.
#pragma once

#include "verdict.h"

namespace fastclip {

constexpr int kMaxSlots = 3, kMaxOwnOptions = 5, kPaceNumbers = 9;

// A parameter group's options.
struct Options {
  Scalar lr{0};
  double weight_decay = 0;
  double own[kMaxOwnOptions] = {};  // A pair is two numbers, and a flag is 0 or 1.
  uint32_t first_pair = 0;          // For the random bits, if the tensors are parts of others.
  uint8_t slots = 0;                // A bit for each that the group uses.
  bool maximize = false;
};

// What one tensor's elements share in one step.
template <class F>
struct Pace {
  F inv_scale, clip_value, factor;
  F roughness;  // A difference of slots below this share of them is only their rounding.
  F own[kPaceNumbers];
  uint32_t slots;
};

// The values of slots that are not in use are zero, and are not stored.
template <class V>
struct Element {
  V grad, weight, slots[kMaxSlots];
};

template <class V, class F>
FASTCLIP_ALWAYS_INLINE V decayed(const Element<V>& x, F decay) {
  return decay != 0 ? x.grad + x.weight * decay : x.grad;
}

// By squaring, since libraries' pow differ in the last bits and a GPU's is long.
FASTCLIP_HOST_DEVICE inline double power(double base, double exponent) {
  double result = 1;
  const double capped = std::fmin(std::fmax(exponent, 0.0), 1e18);
  for (auto bits = static_cast<uint64_t>(capped); bits; bits >>= 1, base *= base) {
    if (bits & 1) result *= base;
  }
  return result;
}

}  // namespace fastclip
