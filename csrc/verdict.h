// How norms become a clip and a skip, for the CPU and CUDA alike. fastclip/_backends/batch.py says
// the same in Python. `wide` picks float64 for the norm and the factor; otherwise they are float32.
#pragma once

#include <cmath>

#include "entry.h"

namespace fastclip {

constexpr double kInfinity = HUGE_VAL;
// From here on a square is infinite in float32, and would stay in an optimizer's second moment.
constexpr double kUnsquarable = 0x1p64;

// Each element becomes clamp(x * inv_scale, -clip_value, clip_value) * factor, computed in float32
// (float64 for float64 elements) with `clip_value` first rounded to the destination's dtype. NaN
// stays NaN.
struct Scaling {
  double inv_scale = 1;
  double clip_value = kInfinity;
  double factor = 1;

  FASTCLIP_HOST_DEVICE bool is_identity() const {
    return inv_scale == 1 && clip_value == kInfinity && factor == 1;
  }
};

FASTCLIP_HOST_DEVICE inline bool is_finite(double x) { return -kInfinity < x && x < kInfinity; }

FASTCLIP_HOST_DEVICE inline double rounded(double x, bool wide) {
  return wide ? x : static_cast<float>(x);
}

// GradScaler's own reciprocal: taken in float64, kept in float32.
FASTCLIP_HOST_DEVICE inline double inverse_scale(double scale) { return rounded(1 / scale, false); }

// torch's operations in torch's order, so that the bits agree.
template <class F>
FASTCLIP_HOST_DEVICE F factor_in(F max_norm, F total_norm) {
  const F factor = (F(1) / (total_norm + F(1e-6))) * max_norm;
  return factor > 1 ? F(1) : factor;
}

FASTCLIP_HOST_DEVICE inline double clip_factor(double max_norm, double total_norm, bool wide) {
  if (rounded(max_norm, wide) == kInfinity) return 1;
  return wide ? factor_in(max_norm, total_norm)
              : factor_in(static_cast<float>(max_norm), static_cast<float>(total_norm));
}

// The norm of the unscaled elements, before and after the value clamp.
struct Norms {
  double raw = 0;
  double clamped = 0;
};

// The norm to clip by, in the working precision. The clamp must not hide an overflow.
FASTCLIP_HOST_DEVICE inline double total_norm_of(Norms norms, bool wide) {
  const double raw = rounded(norms.raw, wide);
  return is_finite(raw) ? rounded(norms.clamped, wide) : raw;
}

// A number that a GPU reads from its own memory when the kernel runs; `value` if `data` is null.
// On the CPU it always is.
struct Scalar {
  double value;
  const void* data = nullptr;
  DType dtype = DType::float64;
  bool is_bool = false;
};

// The run of skipped steps. `alarms` counts those that made a run longer than `patience`.
struct Skips {
  int64_t total, in_a_row, patience, alarms;

  FASTCLIP_HOST_DEVICE void count(bool skipped) {
    total += skipped;
    in_a_row = skipped ? in_a_row + 1 : 0;
    alarms += in_a_row > patience;
  }
};

// Python's Request, less its thresholds. The defaults change nothing.
struct Request {
  Scalar scale{1};
  Scalar max_norm{kInfinity};
  Scalar skip_above{kInfinity};
  Scalar found_inf{0};
  Scalar total_norm{0};  // For a transform; the other calls measure their own.
  double clip_value = kInfinity;
  Skips* skips = nullptr;
  Order order = Order::l2;
  bool wide = false;
  bool guard = false;  // Whether bad norms and limits skip the step. torch's clip has no guard.
};

struct Verdict {
  double total_norm, max_norm;
  bool found_inf, skipped;
  Scaling scaling;  // After `found_inf` it unscales and no more.
};

// `read` gives a Scalar's value.
template <class Read>
FASTCLIP_HOST_DEVICE bool finds_inf(const Request& request, double total_norm, Read read) {
  return read(request.found_inf) != 0 || (request.guard && !is_finite(total_norm));
}

template <class Read>
FASTCLIP_HOST_DEVICE Verdict verdict_on(const Request& request, double total_norm, double max_norm,
                                        double skip_above, Read read) {
  const double inv_scale = inverse_scale(read(request.scale));
  // Only a tensor can be NaN or negative. Whoever steps all the same then gets zeros.
  const bool bad_limit = request.guard && !(max_norm >= 0);
  if (bad_limit) max_norm = 0;
  if (finds_inf(request, total_norm, read)) return {total_norm, max_norm, true, true, {inv_scale}};
  const Scaling scaling{inv_scale, request.clip_value,
                        clip_factor(max_norm, total_norm, request.wide)};
  const bool skipped = bad_limit || !(total_norm <= rounded(skip_above, request.wide)) ||
                       total_norm * scaling.factor >= kUnsquarable;
  return {total_norm, max_norm, false, request.guard && skipped, scaling};
}

}  // namespace fastclip
