#include "cpu/groups.h"

#include "cpu/clip.h"
#include "cpu/decide.h"

namespace fastclip::cpu {
namespace {

// The norm of a whole, from those of its parts.
class Joined {
 public:
  explicit Joined(Order order) : order_(order) {}

  void add(Norms part) {
    const bool squares = order_ == Order::l2;
    const auto term = [&](double norm) { return squares ? norm * norm : norm; };
    accumulate(sums_, {term(part.raw), term(part.clamped)}, order_);
  }
  Norms norms() const { return norms_of(sums_, order_); }

 private:
  Order order_;
  Sums sums_;
};

struct Part {
  std::vector<Entry> entries;
  Updates updates;
  Verdict verdict;
};

std::vector<Part> parts_of(const std::vector<Entry>& entries, const Updates& updates,
                           const std::vector<GroupLimit>& limits) {
  std::vector<Part> parts(limits.size());
  const std::vector<Parameter>& all = updates.parameters;
  for (size_t i = 0, begin = 0, end = 0; i < limits.size(); ++i, begin = end) {
    while (end < all.size() && all[end].place < limits[i].end) ++end;
    if (begin == end) continue;
    parts[i].entries.assign(entries.begin() + begin, entries.begin() + end);
    Updates& own = parts[i].updates;
    own.parameters.assign(all.begin() + begin, all.begin() + end);
    own.groups = {updates.groups[all[begin].group]}, own.rule = updates.rule;
    for (Parameter& parameter : own.parameters) parameter.group = 0;
  }
  return parts;
}

}  // namespace

GroupFindings step_groups(const std::vector<Entry>& entries, const Updates& updates,
                          const std::vector<GroupLimit>& limits, Request request,
                          const Thresholds& thresholds) {
  std::vector<Part> parts = parts_of(entries, updates, limits);
  GroupFindings found;
  found.group_norms.reserve(parts.size());
  const Scaling measured{inverse_scale(request.scale.value), request.clip_value};
  Joined all(request.order), sharing(request.order), clipped(request.order);
  for (size_t i = 0; i < parts.size(); ++i) {
    const Norms norms = Schedule(parts[i].entries).reduce(request.order, measured);
    all.add(norms);
    if (!limits[i].max_norm) sharing.add(norms);
    found.group_norms.push_back(rounded(norms.clamped, request.wide));
  }
  found.norms = all.norms();
  const double total = total_norm_of(found.norms, request.wide);
  const double shared = rounded(sharing.norms().clamped, request.wide);
  const bool found_inf = finds_inf(request, total, value_of);
  request.found_inf = {static_cast<double>(found_inf)};

  const double skip_above = follow(thresholds.skip_above, request.skip_above, total, found_inf);
  bool skipped = !(total <= rounded(skip_above, request.wide));
  const auto judge = [&](double norm, double max_norm) {
    const Verdict verdict = fastclip::verdict_on(request, norm, max_norm, kInfinity, value_of);
    skipped |= verdict.skipped;
    clipped.add({norm * verdict.scaling.factor});
    return verdict;
  };
  found.verdict = judge(shared, follow(thresholds.max_norm, request.max_norm, shared, found_inf));
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& own = limits[i].max_norm;
    parts[i].verdict = own ? judge(found.group_norms[i], *own) : found.verdict;
  }
  found.final_norm = clipped.norms().raw;
  skipped |= found.final_norm >= kUnsquarable;
  found.verdict.total_norm = total, found.verdict.skipped = skipped;
  if (request.skips) request.skips->count(skipped);

  for (Part& part : parts) {
    part.verdict.skipped = skipped;
    Schedule(part.entries).update(part.updates, part.verdict);
  }
  return found;
}

}  // namespace fastclip::cpu
