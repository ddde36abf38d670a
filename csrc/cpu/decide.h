// From norms to a verdict, with the histories and counts that go with it.
#pragma once

#include <algorithm>
#include <vector>

#include "threshold.h"

namespace fastclip::cpu {

// For a request that brings its own norm.
inline Verdict verdict_on(const Request& request, double total_norm) {
  return verdict_on(request, total_norm, request.max_norm.value, request.skip_above.value,
                    [](const Scalar& scalar) { return scalar.value; });
}

inline Verdict decide(Request request, const Thresholds& thresholds, Norms norms) {
  const double norm = total_norm_of(norms, request.wide);
  const auto ranked = [](const Threshold& threshold, int64_t rank) {
    std::vector<double> sorted(threshold.history, threshold.history + threshold.length);
    std::nth_element(sorted.begin(), sorted.begin() + rank, sorted.end());
    return sorted[rank];
  };
  if (thresholds.max_norm.history) request.max_norm = {limit_of(thresholds.max_norm, norm, ranked)};
  if (thresholds.skip_above.history) {
    request.skip_above = {limit_of(thresholds.skip_above, norm, ranked)};
  }
  const Verdict verdict = verdict_on(request, norm);

  if (request.skips) request.skips->count(verdict.skipped);
  for (const Threshold* threshold : {&thresholds.max_norm, &thresholds.skip_above}) {
    double* history = threshold->history;
    if (!history || !is_recorded(norm, verdict.found_inf)) continue;
    if (threshold->is_zscore) {
      record_zscore(*threshold, norm, ranked, [](int64_t n, auto write) {
        for (int64_t i = 0; i < n; ++i) write(i);
      });
    } else {
      *std::copy(history + 1, history + threshold->length, history) = norm;
    }
  }
  return verdict;
}

}  // namespace fastclip::cpu
