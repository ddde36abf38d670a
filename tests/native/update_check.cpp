// The optimizers' kernels and the decision before them against scalar loops, on buffers of exactly
// the right size. The rules are written out again here, in the textbook's order and in float64.
#include <deque>

#include "buffers.h"
#include "cpu/decide.h"

using namespace fastclip;

namespace {

bool coin() { return rng() % 2; }

struct Kind {
  DType weight, grad;
  bool master;
};

// A tensor with its state. What the rule does not use is empty, and its pointer null.
struct Parameter {
  Buffer grad, weight, first, second, largest, master, steps;
  uint32_t group;

  Parameter(Kind kind, int64_t numel, const Group& rule, bool amsgrad, uint32_t group)
      : grad(kind.grad, numel),
        weight(kind.weight, numel),
        first(kind.master ? DType::float32 : kind.weight, rule.adam || rule.beta1 ? numel : 0),
        second(first.dtype, rule.adam ? numel : 0),
        largest(first.dtype, amsgrad ? numel : 0),
        master(DType::float32, kind.master ? numel : 0),
        steps(DType::float32, rule.adam || (rule.beta1 && rule.beta2)),
        group(group) {
    for (Buffer* squares : {&second, &largest}) {
      for (int64_t i = 0; i < squares->numel; ++i) squares->set(i, std::abs(squares->get(i)) + 0.1);
    }
    for (int64_t i = 0; i < master.numel; ++i) {
      if (rng() % 4) weight.set(i, master.get(i));  // The others have been overwritten.
    }
    if (steps.numel) steps.set(0, coin() ? 0 : rng() % 2000);
    Buffer& spoilt = coin() ? grad : largest;
    if (spoilt.numel && coin()) spoilt.set(rng() % numel, NAN);
  }

  Entry entry() {
    return {grad.bytes.data(), nullptr, grad.numel, grad.dtype,
            std::max(grad.dtype, DType::float32)};
  }
  Slot slot() {
    const auto of = [](Buffer& buffer) -> void* { return buffer.bytes.data(); };
    return {of(weight),
            of(first),
            of(second),
            of(largest),
            static_cast<float*>(of(master)),
            static_cast<float*>(of(steps)),
            weight.dtype,
            group};
  }
};

// The arithmetic's error on numbers of order one, and then one rounding.
bool holds(Buffer& buffer, int64_t i, double expected) {
  if (!buffer.numel) return true;
  const double slack = (buffer.dtype == DType::float64 ? 1e-13 : 2e-6) * (1 + std::abs(expected));
  const double actual = buffer.get(i);
  if (expected != expected) return actual != actual;
  return std::abs(actual - expected) <= slack ||
         (stored(expected - slack, buffer.dtype) <= actual &&
          actual <= stored(expected + slack, buffer.dtype));
}

void check_step(Parameter& before, Parameter& after, const Group& rule, Scaling scaling) {
  const double lr = rule.lr.value, count = before.steps.numel ? before.steps.get(0) + 1 : -1;
  const double bias1 = 1 - std::pow(rule.beta1, count), bias2 = 1 - std::pow(rule.beta2, count);
  CHECK(after.grad.bytes == before.grad.bytes && holds(after.steps, 0, count));
  for (int64_t i = 0; i < before.weight.numel; ++i) {
    const auto old = [&](Buffer& buffer) { return buffer.numel ? buffer.get(i) : 0; };
    double w = old(before.weight), m = old(before.first), v = old(before.second);
    if (before.master.numel && stored(old(before.master), before.weight.dtype) == w) {
      w = old(before.master);
    }
    double g =
        std::clamp(old(before.grad) * scaling.inv_scale, -scaling.clip_value, scaling.clip_value);
    g *= rule.maximize ? -scaling.factor : scaling.factor;
    rule.decoupled ? w -= lr* rule.weight_decay* w : g += rule.weight_decay * w;
    if (rule.adam) {
      m += (1 - rule.beta1) * (g - m);
      v += (1 - rule.beta2) * (g * g - v);
      const double most = old(before.largest), top = most > v || most != most ? most : v;
      CHECK(holds(after.second, i, v) && holds(after.largest, i, top));
      g = (m / bias1) / (std::sqrt(top / bias2) + rule.eps);
    } else if (rule.beta1) {
      m = rule.beta1 * m + (count == 1 ? 1 : 1 - rule.beta2) * g;
      g = rule.nesterov ? g + rule.beta1 * m : m;
    }
    w -= lr * g;
    CHECK(holds(after.first, i, m) && holds(after.weight, i, w) && holds(after.master, i, w));
    if (after.master.numel) {
      CHECK(near(after.weight.get(i), stored(after.master.get(i), after.weight.dtype), 0));
    }
  }
}

Group random_group(bool adam) {
  Group rule;
  rule.lr = {coin() ? 0.01 : 0.1}, rule.weight_decay = coin() ? 0.1 : 0;
  rule.adam = adam, rule.maximize = coin();
  if (adam) {
    rule.beta1 = coin() ? 0.9 : 0, rule.beta2 = coin() ? 0.999 : 0.5;
    rule.eps = 0.01, rule.decoupled = coin();
  } else if (rng() % 4) {
    rule.beta1 = 0.9, rule.nesterov = coin(), rule.beta2 = rule.nesterov || coin() ? 0 : 0.3;
  }
  return rule;
}

// Two groups, of two tensors each.
void check_list(Kind kind, bool adam, std::vector<int64_t> sizes) {
  const Scaling scalings[] = {{}, {1, kInfinity, 0.75}, {0.25, 0.3, 0.5}};
  const Scaling scaling = scalings[rng() % 3];
  Updates updates{{}, {random_group(adam), random_group(adam)}};
  const bool amsgrad[] = {adam && coin(), adam && coin()};
  std::vector<Parameter> before;
  for (uint32_t i = 0; i < sizes.size(); ++i) {
    before.emplace_back(kind, sizes[i], updates.groups[i / 2], amsgrad[i / 2], i / 2);
  }
  std::vector<Parameter> after = before;
  std::vector<Entry> entries;
  for (Parameter& each : after)
    entries.push_back(each.entry()), updates.slots.push_back(each.slot());
  cpu::Schedule(entries).update(updates, scaling);
  for (size_t i = 0; i < sizes.size(); ++i) {
    check_step(before[i], after[i], updates.groups[i / 2], scaling);
  }
}

struct ScalarPercentile {
  Percentile rule;
  size_t window;
  std::deque<double> norms;

  double limit() const {
    if (norms.size() < window) return rule.initial;
    std::vector<double> sorted(norms.begin(), norms.end());
    std::sort(sorted.begin(), sorted.end());
    const double at = rule.q / 100 * (window - 1), share = at - std::floor(at);
    const double value = sorted[std::floor(at)] * (1 - share) + sorted[std::ceil(at)] * share;
    return std::clamp(value, rule.low, rule.high);
  }
  void record(double norm) {
    norms.push_back(norm);
    if (norms.size() > window) norms.pop_front();
  }
};

struct ScalarZScore {
  ZScore rule;
  std::vector<double> seeds;
  double mean = 0, variance = 0, outliers = 0;

  static double median(std::vector<double> norms) {
    std::sort(norms.begin(), norms.end());
    return (norms[(norms.size() - 1) / 2] + norms[norms.size() / 2]) / 2;
  }

  double limit(double norm) const {
    const double score = (norm - mean) / (std::sqrt(variance) + 1e-6);
    if (seeds.size() < rule.warmup || !(score > rule.z)) return rule.high;
    return std::min(mean + rule.z * rule.z * std::sqrt(variance) / score, rule.high);
  }
  void record(double norm) {
    if (seeds.size() < rule.warmup) {
      seeds.push_back(norm);
      mean = median(seeds);
      std::vector<double> distances;
      for (double x : seeds) distances.push_back(std::fabs(x - mean));
      variance = std::pow(1.4826 * median(distances), 2);
      return;
    }
    const double deviation = std::sqrt(variance) + 1e-6, cap = std::min(rule.z, 2.5);
    outliers = (norm - mean) / deviation > cap ? outliers + 1 : 0;
    norm = std::min(norm, mean + (outliers > 10 ? outliers : cap) * deviation);
    mean += (1 - rule.alpha) * (norm - mean);
    variance += (1 - rule.alpha) * ((norm - mean) * (norm - mean) - variance);
  }
};

// A run with spikes, zeros and overflows. One threshold is the limit, and the other the skip's.
void check_decisions(size_t window, double q, bool percentile_clips) {
  ScalarPercentile percentile{{q, 1.25, 1.1, 30}, window, {}};
  ScalarZScore zscore{{0.9, 2, 5, 50}, {}};
  std::vector<double> ranks(window, -1), moments(ZScore::kSeeds + 5);
  Threshold by_rank{ranks.data(), static_cast<int64_t>(window), false, {percentile.rule}};
  Threshold by_score{moments.data(), ZScore::kSeeds + 5, true, {}};
  by_score.zscore = zscore.rule;
  const Thresholds thresholds =
      percentile_clips ? Thresholds{by_rank, by_score} : Thresholds{by_score, by_rank};
  Skips skips{0, 0, 1, 0};
  int64_t total = 0, in_a_row = 0, alarms = 0;
  for (int step = 0; step < 300; ++step) {
    const double odd[] = {0, NAN, kInfinity, 20, 100};
    const double raw = rng() % 4 ? 1 + rng() % 1000 / 999.0 : odd[rng() % 5];
    Request request;
    request.wide = request.guard = true, request.skips = &skips;
    request.scale = {4}, request.found_inf = {rng() % 20 ? 0.0 : 1.0};
    const double norm = is_finite(raw) ? 0.9 * raw : raw;  // The clamp hides the others.
    const Verdict verdict = cpu::decide(request, thresholds, {raw, is_finite(raw) ? norm : 1});

    const bool found_inf = !is_finite(raw) || request.found_inf.value;
    double limit = percentile.limit(), spike = zscore.limit(norm);
    if (!percentile_clips) std::swap(limit, spike);
    const bool skipped = found_inf || norm > spike;
    CHECK(near(verdict.total_norm, norm, 0) && near(verdict.max_norm, limit, 1e-9));
    CHECK(verdict.found_inf == found_inf && verdict.skipped == skipped);
    CHECK(verdict.scaling.inv_scale == 0.25);
    CHECK(near(verdict.scaling.factor, found_inf ? 1 : std::min(limit / (norm + 1e-6), 1.0), 1e-9));
    total += skipped, in_a_row = skipped ? in_a_row + 1 : 0, alarms += in_a_row > 1;
    CHECK(skips.total == total && skips.in_a_row == in_a_row && skips.alarms == alarms);
    if (!found_inf && norm > 0) percentile.record(norm), zscore.record(norm);
  }
  CHECK(alarms > 0 && total < 300);
}

}  // namespace

int main() {
  for (size_t window : {1, 2, 17}) {
    for (double q : {0.0, 37.0, 100.0}) {
      check_decisions(window, q, true), check_decisions(window, q, false);
    }
  }
  std::vector<Kind> kinds;
  for (DType dtype : kAll) {
    kinds.push_back({dtype, dtype, false});
    if (item_size(dtype) > 2) continue;
    kinds.push_back({dtype, dtype, true}), kinds.push_back({dtype, DType::float32, true});
  }
  set_thread_pool({on_two_threads, [](uint32_t* count) { return *count = 2, 0; }});
  for (Isa isa : {Isa::generic, Isa::avx2, Isa::avx512}) {
    if (cap_isa(isa) != isa) continue;
    for (Kind kind : kinds) {
      for (bool adam : {false, true}) {
        for (int64_t n = 0; n < 33; ++n) check_list(kind, adam, {n, 33 + n, 66 + n, 1});
        check_list(kind, adam, {kChunk + 77, 0, 5, kChunk / 2});
      }
    }
    std::printf("isa %d agrees\n", static_cast<int>(isa));
  }
}
