// The optimizers' kernels and the decision before them against scalar loops, on buffers of exactly
// the right size. The rules are written out again here, in the textbook's order and in float64.
#include <deque>

#include "buffers.h"
#include "cpu/decide.h"
#include "cpu/row_update.h"

using namespace fastclip;

namespace {

bool coin() { return rng() % 2; }

struct Kind {
  DType weight, grad;
  Form form;
};

enum RuleCode { kSgd, kAdam, kRmsProp, kAdagrad };
constexpr int kSlotsOf[] = {1, 3, 3, 1}, kSquaresOf[] = {0, 6, 1, 1};

// The value that is `count` codes above zero, in a block whose top is 2^(scale - 127).
double coded_size(int count, int scale, bool squares) {
  const int below = (squares ? 255 : 127) - count, knee = squares ? 192 : 64;
  const int depth = below <= knee ? 8 * below : 8 * knee + 32 * (below - knee);
  return count ? decode(std::max(128 * scale - depth, 0), DType::bfloat16) : 0;
}

// A tensor with its state. What is not in use is empty, and its pointer null.
struct Tensors {
  int rule;
  Form form;
  uint32_t group;
  bool unscales = coin();
  Buffer grad, weight, master, steps;
  std::vector<Buffer> slots;
  std::vector<uint8_t> codes[kMaxSlots], scales;
  std::vector<int8_t> remainders;

  Tensors(Kind kind, int64_t numel, int rule, const Options& options, uint32_t group)
      : rule(rule),
        form(kind.form),
        group(group),
        grad(kind.grad, numel),
        weight(kind.weight, numel),
        master(DType::float32, form == Form::master ? numel : 0),
        steps(DType::float32, rule != kSgd || form >= Form::remainder || coin()) {
    const DType dtypes[] = {kind.weight, DType::float32, DType::bfloat16, DType::bfloat16};
    for (int k = 0; k < kMaxSlots; ++k) {
      const int64_t count = options.slots >> k & 1 ? numel : 0;
      Buffer& slot = slots.emplace_back(dtypes[int(form)], is_coded() ? 0 : count, 0.25);
      for (int64_t i = 0; i < slot.numel && squares(k); ++i) slot.set(i, std::abs(slot.get(i)) + 3);
      codes[k].resize(is_coded() ? count : 0);
      for (uint8_t& code : codes[k]) code = squares(k) ? 224 + rng() % 32 : rng() % 255 - 127;
    }
    scales.resize(is_coded() ? (numel + kBlock - 1) / kBlock * kSlotsOf[rule] : 0);
    for (size_t i = 0; i < scales.size(); ++i) scales[i] = squares(i % kSlotsOf[rule]) ? 129 : 126;
    remainders.resize(form >= Form::remainder && item_size(kind.weight) == 2 ? numel : 0);
    for (int8_t& each : remainders) each = rng();
    for (int64_t i = 0; i < master.numel; ++i) {
      if (rng() % 4) weight.set(i, master.get(i));  // The others have been overwritten.
    }
    if (steps.numel) steps.set(0, coin() ? 0 : rng() % 2000);
    Buffer& spoilt = coin() ? grad : slots[2];
    if (spoilt.numel && !is_coded() && coin()) spoilt.set(rng() % numel, NAN);
  }

  bool is_coded() const { return form == Form::coded; }
  bool squares(int k) const { return kSquaresOf[rule] >> k & 1; }
  bool has(int k) const { return slots[k].numel || !codes[k].empty(); }
  int scale(int k, int64_t i) const { return scales[i / kBlock * kSlotsOf[rule] + k]; }

  double slot(int k, int64_t i) {
    if (!has(k)) return 0;
    if (!is_coded()) return slots[k].get(i);
    const int code = squares(k) ? codes[k][i] : static_cast<int8_t>(codes[k][i]);
    return std::copysign(coded_size(std::abs(code), scale(k, i), squares(k)), code);
  }

  double value(int64_t i) {
    const double own = weight.get(i);
    if (master.numel && stored(master.get(i), weight.dtype) == own) return master.get(i);
    if (remainders.empty() || own != own) return own;
    const int code = weight.at<uint16_t>(i) & 0x7fff, next = code + (remainders[i] < 0 ? -1 : 1);
    const double gap = magnitude_of(std::max(next, 0), weight.dtype) - std::abs(own);
    return std::copysign(std::abs(own) + gap * std::abs(remainders[i]) / 256, own);
  }

  Entry entry() {
    return {grad.bytes.data(), unscales ? grad.bytes.data() : nullptr, grad.numel, grad.dtype,
            std::max(grad.dtype, DType::float32)};
  }
  Parameter parameter() {
    const auto of = [](Buffer& buffer) -> void* { return buffer.bytes.data(); };
    const auto slot = [&](int k) { return is_coded() ? codes[k].data() : of(slots[k]); };
    return {of(weight),
            master.numel ? of(master) : remainders.data(),
            {slot(0), slot(1), slot(2)},
            scales.data(),
            static_cast<float*>(of(steps)),
            weight.dtype,
            form,
            group,
            group};
  }
};

// The arithmetic's error on numbers of order one.
double slack_of(DType dtype, double expected) {
  return (dtype == DType::float64 ? 1e-13 : 2e-6) * (1 + std::abs(expected));
}

// That, and then one rounding to the nearest.
bool holds(Buffer& buffer, int64_t i, double expected) {
  if (!buffer.numel) return true;
  const double slack = slack_of(buffer.dtype, expected), actual = buffer.get(i);
  if (expected != expected) return actual != actual;
  return std::abs(actual - expected) <= slack ||
         (stored(expected - slack, buffer.dtype) <= actual &&
          actual <= stored(expected + slack, buffer.dtype));
}

// That, and then a rounding either way, to values that are `share` of their size apart.
bool is_beside(double actual, double expected, double share) {
  if (expected != expected) return actual != actual;
  return std::abs(actual - expected) <=
         share * std::abs(expected) + slack_of(DType::float32, expected);
}

bool holds_slot(Tensors& after, int k, int64_t i, double expected) {
  if (!after.has(k)) return true;
  if (after.form < Form::remainder) return holds(after.slots[k], i, expected);
  if (!after.is_coded()) return is_beside(after.slot(k, i), expected, 0x1p-7);
  const double depth = after.scale(k, i) - 127 - std::log2(std::abs(expected));
  const int knee = after.squares(k) ? 12 : 4, deepest = after.squares(k) ? 25 : 19;
  if (depth > deepest) return std::abs(after.slot(k, i)) <= 2 * std::abs(expected);
  return is_beside(after.slot(k, i), expected, depth < knee ? 0x1p-4 : 0x1p-2);
}

// The new weight. `s` has the slots.
double textbook(int rule, const Options& options, double count, double w, double g, double* s) {
  const double lr = options.lr.value, *own = options.own;
  rule == kAdam&& own[4] ? w -= lr* options.weight_decay* w : g += options.weight_decay * w;
  if (rule == kAdam) {
    s[0] += (1 - own[0]) * (g - s[0]), s[1] += (1 - own[1]) * (g * g - s[1]);
    s[2] = s[2] > s[1] || s[2] != s[2] ? s[2] : s[1];
    const double bias1 = 1 - std::pow(own[0], count), bias2 = 1 - std::pow(own[1], count);
    g = (s[0] / bias1) / (std::sqrt(s[2] / bias2) + own[2]);
  } else if (rule == kRmsProp) {
    s[0] += (1 - own[0]) * (g * g - s[0]), s[2] += (1 - own[0]) * (g - s[2]);
    g = s[1] = own[2] * s[1] + g / (std::sqrt(s[0] - own[3] * s[2] * s[2]) + own[1]);
  } else if (rule == kAdagrad) {
    s[0] += g * g;
    g /= (std::sqrt(s[0]) + own[1]) * (1 + (count - 1) * own[0]);
  } else if (own[0]) {
    s[0] = own[0] * s[0] + (count == 1 ? 1 : 1 - own[1]) * g;
    g = own[2] ? g + own[0] * s[0] : s[0];
  }
  return w - lr * g;
}

void check_step(Tensors& before, Tensors& after, const Options& options, Scaling scaling) {
  const double count = before.steps.numel ? before.steps.get(0) + 1 : -1;
  CHECK(holds(after.steps, 0, count) && (after.unscales || after.grad.bytes == before.grad.bytes));
  for (int64_t i = 0; i < before.weight.numel; ++i) {
    double s[] = {before.slot(0, i), before.slot(1, i), before.slot(2, i)};
    double g = before.grad.get(i) * scaling.inv_scale;
    CHECK(!after.unscales || holds(after.grad, i, g));
    g = std::clamp(g, -scaling.clip_value, scaling.clip_value);
    g *= options.maximize ? -scaling.factor : scaling.factor;
    const double w = textbook(before.rule, options, count, before.value(i), g, s);
    for (int k = 0; k < kMaxSlots; ++k) CHECK(holds_slot(after, k, i, s[k]));
    if (!after.remainders.empty()) {
      CHECK(is_beside(after.value(i), w, std::ldexp(1, -8 - fraction_bits(after.weight.dtype))));
      continue;
    }
    CHECK(holds(after.weight, i, w) && holds(after.master, i, w));
    if (after.master.numel) {
      CHECK(near(after.weight.get(i), stored(after.master.get(i), after.weight.dtype), 0));
    }
  }
}

Options random_options(int rule) {
  Options options;
  double* own = options.own;
  options.lr = {coin() ? 0.01 : 0.1}, options.weight_decay = coin() ? 0.1 : 0;
  options.maximize = coin();
  if (rule == kAdam) {
    own[0] = coin() ? 0.9 : 0, own[1] = coin() ? 0.999 : 0.5, own[2] = 0.01;
    own[3] = coin(), own[4] = coin(), options.slots = own[3] ? 7 : 3;
  } else if (rule == kRmsProp) {
    own[0] = 0.9, own[1] = 0.01, own[2] = coin() ? 0.5 : 0, own[3] = coin();
    options.slots = 1 | (own[2] ? 2 : 0) | (own[3] ? 4 : 0);
  } else if (rule == kAdagrad) {
    own[0] = coin() ? 0.01 : 0, own[1] = 0.01, options.slots = 1;
  } else if (rng() % 4) {
    own[0] = 0.9, own[2] = coin(), own[1] = own[2] || coin() ? 0 : 0.3, options.slots = 1;
  }
  return options;
}

// Two groups, of two tensors each.
void check_list(Kind kind, int rule, std::vector<int64_t> sizes) {
  const Scaling scalings[] = {{}, {1, kInfinity, 0.75}, {0.25, 0.3, 0.5}};
  const Scaling scaling = scalings[rng() % 3];
  Updates updates{{}, {random_options(rule), random_options(rule)}, rule};
  std::vector<Tensors> before;
  for (uint32_t i = 0; i < sizes.size(); ++i) {
    before.emplace_back(kind, sizes[i], rule, updates.groups[i / 2], i / 2);
  }
  std::vector<Tensors> after = before;
  std::vector<Entry> entries;
  for (Tensors& each : after) {
    entries.push_back(each.entry()), updates.parameters.push_back(each.parameter());
  }
  cpu::Schedule(entries).update(updates, {1, 1, false, false, scaling});
  for (size_t i = 0; i < sizes.size(); ++i) {
    check_step(before[i], after[i], updates.groups[i / 2], scaling);
  }
}

// A step on some rows, against the dense step that `check_list` has checked.
void check_rows(Kind kind, int rule, int64_t cells, int64_t width) {
  Updates updates{{}, {random_options(rule)}, rule};
  Tensors before(kind, cells * width, rule, updates.groups[0], 0);
  const int64_t bytes = width * item_size(kind.grad);
  std::vector<int64_t> keys;
  std::vector<char> values;
  for (int64_t row = 0; row < cells; ++row) {
    char* own = before.grad.bytes.data() + row * bytes;
    if (coin()) {
      keys.push_back(row), values.insert(values.end(), own, own + bytes);
    } else {
      std::fill_n(own, bytes, 0);
    }
  }
  keys.shrink_to_fit(), values.shrink_to_fit();
  Tensors dense = before, sparse = before;
  const SparseRows rows{keys.data(), values.data(), static_cast<int64_t>(keys.size()),
                        cells,       width,         rule == kSgd && coin()};
  updates.parameters = {dense.parameter()};
  cpu::Schedule({dense.entry()}).update(updates, {1, 1, false, false, {}});
  updates.parameters = {sparse.parameter()};
  cpu::update_rows(updates, rows, {});
  CHECK(sparse.steps.bytes == dense.steps.bytes);
  for (int64_t i = 0; i < cells * width; ++i) {
    const bool moves = rows.moves_all || std::binary_search(keys.begin(), keys.end(), i / width);
    Tensors& expected = moves ? dense : before;
    CHECK(near(sparse.value(i), expected.value(i), 0));
    for (int k = 0; k < kMaxSlots; ++k) {
      CHECK((sparse.is_coded() && width % kBlock) ||
            near(sparse.slot(k, i), expected.slot(k, i), 0));
    }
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
  std::vector<Kind> kinds = {{DType::float32, DType::float32, Form::coded}};
  for (DType dtype : kAll) {
    kinds.push_back({dtype, dtype, Form::plain});
    if (item_size(dtype) > 2) continue;
    for (Form form : {Form::master, Form::remainder, Form::coded}) {
      kinds.push_back({dtype, dtype, form}), kinds.push_back({dtype, DType::float32, form});
    }
  }
  set_thread_pool({on_two_threads, [](uint32_t* count) { return *count = 2, 0; }});
  for (Isa isa : {Isa::generic, Isa::avx2, Isa::avx512}) {
    if (cap_isa(isa) != isa) continue;
    for (Kind kind : kinds) {
      for (int rule = 0; rule < Rules::kCount; ++rule) {
        for (int64_t n = rule; n < 33; n += Rules::kCount) {
          check_list(kind, rule, {n, 33 + n, 66 + n, 1});
        }
        if (kind.grad != kind.weight) continue;
        for (int64_t width : {1, 7, 32, 45}) check_rows(kind, rule, 70, width);
      }
      check_list(kind, rng() % Rules::kCount, {kChunk + 77, 0, 5, kChunk / 2});
    }
    std::printf("isa %d agrees\n", static_cast<int>(isa));
  }
}
