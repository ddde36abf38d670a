// Limits that follow the recent norms, for the CPU and CUDA alike. fastclip/_policy/thresholds.py
// states the same float64 steps in the same order, so a run can change devices.
#pragma once

#include "verdict.h"

namespace fastclip {

struct Percentile {
  double q, initial, low, high;
};
struct ZScore {
  double alpha, z, warmup, high;
};

struct Threshold {
  // A percentile's latest norms, oldest first, with -1 for those that are still to come; or a
  // z-score's count, mean and variance. Null for a limit that is fixed.
  double* history = nullptr;
  int64_t length = 0;
  bool is_zscore = false;
  union {
    Percentile percentile;
    ZScore zscore;
  };
};

// They take the place of a Request's fields of the same names.
struct Thresholds {
  Threshold max_norm, skip_above;

  FASTCLIP_HOST_DEVICE bool any() const { return max_norm.history || skip_above.history; }
};

// `ranked(threshold, k)` gives the k-th smallest number in the history.
template <class Ranked>
FASTCLIP_HOST_DEVICE double limit_of(const Threshold& threshold, double norm, Ranked ranked) {
  const double* history = threshold.history;
  if (threshold.is_zscore) {
    const ZScore& rule = threshold.zscore;
    const double mean = history[1], deviation = std::sqrt(history[2]);
    const double score = (norm - mean) / (deviation + 1e-6);
    if (!(history[0] >= rule.warmup && score > rule.z)) return rule.high;
    return std::fmin(mean + deviation * (rule.z * rule.z) / score, rule.high);
  }
  const Percentile& rule = threshold.percentile;
  if (history[0] < 0) return rule.initial;
  const double position = rule.q / 100 * static_cast<double>(threshold.length - 1);
  const auto rank = static_cast<int64_t>(position);
  const double share = position - static_cast<double>(rank), below = ranked(threshold, rank);
  const double above = share > 0 ? ranked(threshold, rank + 1) : below;
  return std::fmin(std::fmax(below + (above - below) * share, rule.low), rule.high);
}

// A norm of zero says nothing about scale.
FASTCLIP_HOST_DEVICE inline bool is_recorded(double norm, bool found_inf) {
  return norm > 0 && !found_inf;
}

FASTCLIP_HOST_DEVICE inline void record_zscore(const Threshold& threshold, double norm) {
  const ZScore& rule = threshold.zscore;
  double* history = threshold.history;
  const double count = history[0] + 1, mean = history[1], variance = history[2];
  history[0] = count;
  if (count <= rule.warmup) {
    history[1] = mean + (norm - mean) / count;
    history[2] = variance + ((norm - mean) * (norm - history[1]) - variance) / count;
    return;
  }
  const double capped = std::fmin(norm, mean + (std::sqrt(variance) + 1e-6) * rule.z);
  history[1] = mean * rule.alpha + capped * (1 - rule.alpha);
  history[2] =
      variance * rule.alpha + (capped - history[1]) * (capped - history[1]) * (1 - rule.alpha);
}

}  // namespace fastclip
