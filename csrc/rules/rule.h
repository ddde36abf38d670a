// What the rules share, on the CPU and CUDA alike.
//
// A rule is a struct whose options and slots are in the order that fastclip/_rules/ declares:
//   kName, kSlots
//   kAlways, kSquares   a bit for each slot that every group uses, and that is never negative
//   pace                fills Pace::own and may change Pace::decay, once a tensor and step
//   advance             the new weight and slots of one element, or of a vector of elements
// The gradient comes clipped and with its weight decay. `advance` never sees how its numbers are
// stored. Its `Math` has clamp(x, limit), max(a, b) and sqrt(x) for V, which all keep NaN.
#pragma once

#include "verdict.h"

namespace fastclip {

constexpr int kMaxSlots = 3, kMaxOwnOptions = 5, kPaceNumbers = 8;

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
  F decay;      // The share of the weight that is added to the gradient.
  F roughness;  // A difference of slots below this share of them is only their rounding.
  F own[kPaceNumbers];
  uint8_t slots;
  bool rescales, decays;  // Whether the first two change anything, and `decay`.
};

// The values of slots that are not in use are zero, and are not stored.
template <class V>
struct Element {
  V grad, weight, slots[kMaxSlots];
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

}  // namespace fastclip
