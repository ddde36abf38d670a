// From norms to a verdict, with the histories and counts that go with it.
#pragma once

#include <algorithm>
#include <vector>

#include "threshold.h"

namespace fastclip::cpu {

inline double value_of(const Scalar& scalar) { return scalar.value; }

// For a request that brings its own norm.
inline Verdict verdict_on(const Request& request, double total_norm) {
  return verdict_on(request, total_norm, request.max_norm.value, request.skip_above.value,
                    value_of);
}

// Gives the limit, and then adds the norm to the history. Without one, the limit is `fixed`.
inline double follow(const Threshold& threshold, Scalar fixed, double norm, bool found_inf) {
  double* history = threshold.history;
  if (!history) return fixed.value;
  const auto ranked = [](const Threshold& threshold, int64_t rank) {
    std::vector<double> sorted(threshold.history, threshold.history + threshold.length);
    std::nth_element(sorted.begin(), sorted.begin() + rank, sorted.end());
    return sorted[rank];
  };
  const double limit = limit_of(threshold, norm, ranked);
  if (!is_recorded(norm, found_inf)) return limit;
  if (threshold.is_zscore) {
    record_zscore(threshold, norm, ranked, [](int64_t n, auto write) {
      for (int64_t i = 0; i < n; ++i) write(i);
    });
  } else {
    *std::copy(history + 1, history + threshold.length, history) = norm;
  }
  return limit;
}

inline Verdict decide(Request request, const Thresholds& thresholds, Norms norms) {
  const double norm = total_norm_of(norms, request.wide);
  const bool found_inf = finds_inf(request, norm, value_of);
  request.max_norm = {follow(thresholds.max_norm, request.max_norm, norm, found_inf)};
  request.skip_above = {follow(thresholds.skip_above, request.skip_above, norm, found_inf)};
  const Verdict verdict = verdict_on(request, norm);
  if (request.skips) request.skips->count(verdict.skipped);
  return verdict;
}

}  // namespace fastclip::cpu
