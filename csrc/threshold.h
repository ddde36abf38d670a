// Limits that follow the recent norms, for the CPU and CUDA alike. fastclip/_policy/thresholds.py
// states the same float64 steps in the same order, so a run can change devices.
#pragma once

#include "verdict.h"

namespace fastclip {

struct Percentile {
  double q, initial, low, high;
};
struct ZScore {
  // A history holds the count, the mean, the variance and the number of outliers in a row. From
  // here on it has a place for each norm of the warm-up, and 0 in those that are not in use.
  static constexpr int64_t kSeeds = 4;
  // The largest score that is recorded in full, and how many outliers in a row are still a burst.
  static constexpr double kOutlier = 2.5, kBurst = 10;
  // A normal distribution's standard deviation, over its median deviation.
  static constexpr double kToDeviation = 1.4826;

  double alpha, z, warmup, high;
};

struct Threshold {
  // A percentile's latest norms, oldest first, with -1 for those that are still to come; or a
  // z-score's, as above. Null for a limit that is fixed.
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
FASTCLIP_HOST_DEVICE double percentile_of(const Threshold& threshold, double q, Ranked ranked) {
  const double position = q / 100 * static_cast<double>(threshold.length - 1);
  const auto rank = static_cast<int64_t>(position);
  const double share = position - static_cast<double>(rank), below = ranked(threshold, rank);
  const double above = share > 0 ? ranked(threshold, rank + 1) : below;
  return below + (above - below) * share;
}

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
  return std::fmin(std::fmax(percentile_of(threshold, rule.q, ranked), rule.low), rule.high);
}

// A norm of zero says nothing about scale.
FASTCLIP_HOST_DEVICE inline bool is_recorded(double norm, bool found_inf) {
  return norm > 0 && !found_inf;
}

// `for_each(n, write)` calls `write(i)` once for each i below n. All writes go through it, so that
// the threads of a block can call this together.
template <class Ranked, class ForEach>
FASTCLIP_HOST_DEVICE void record_zscore(const Threshold& threshold, double norm, Ranked ranked,
                                        ForEach for_each) {
  const ZScore& rule = threshold.zscore;
  double* history = threshold.history;
  const double count = history[0] + 1;
  double mean = history[1], variance = history[2], outliers = history[3];
  if (count > rule.warmup) {
    const double padded = std::sqrt(variance) + 1e-6, cap = std::fmin(rule.z, ZScore::kOutlier);
    outliers = norm > mean + padded * cap ? outliers + 1 : 0;
    const double capped =
        std::fmin(norm, mean + padded * (outliers > ZScore::kBurst ? outliers : cap));
    mean = mean * rule.alpha + capped * (1 - rule.alpha);
    variance = variance * rule.alpha + (capped - mean) * (capped - mean) * (1 - rule.alpha);
  } else {
    double* seeds = history + ZScore::kSeeds;
    const Threshold warmup{seeds, threshold.length - ZScore::kSeeds, false, {}};
    for_each(1, [=](int64_t) { seeds[static_cast<int64_t>(count) - 1] = norm; });
    if (count == rule.warmup) {
      mean = percentile_of(warmup, 50, ranked);
      for_each(warmup.length, [=](int64_t i) { seeds[i] = std::fabs(seeds[i] - mean); });
      const double deviation = percentile_of(warmup, 50, ranked) * ZScore::kToDeviation;
      variance = deviation * deviation;
      for_each(warmup.length, [=](int64_t i) { seeds[i] = 0; });
    }
  }
  for_each(1, [=](int64_t) {
    history[0] = count, history[1] = mean, history[2] = variance, history[3] = outliers;
  });
}

}  // namespace fastclip
