// An optimizer's step when groups have limits of their own. fastclip/_lists/grouped.py says the
// same in Python.
#pragma once

#include <optional>
#include <vector>

#include "threshold.h"
#include "update.h"

namespace fastclip::cpu {

struct GroupLimit {
  size_t end;                      // The place after that of the group's last parameter.
  std::optional<double> max_norm;  // None if it shares the request's.
};

struct GroupFindings {
  Norms norms;
  Verdict verdict;  // Its limit and its factor are those of the groups that share them.
  double final_norm;
  std::vector<double> group_norms;
};

// The parameters of `updates` are in the order of their places.
GroupFindings step_groups(const std::vector<Entry>& entries, const Updates& updates,
                          const std::vector<GroupLimit>& limits, Request request,
                          const Thresholds& thresholds);

}  // namespace fastclip::cpu
