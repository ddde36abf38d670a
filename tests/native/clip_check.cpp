// The clipping kernels against scalar loops, on buffers of exactly the right size.
#include <map>

#include "buffers.h"
#include "cpu/coalesce.h"
#include "cpu/units.h"

using namespace fastclip;

namespace {

double norm(const std::vector<double>& values, Order order) {
  double total = 0;
  for (double x : values) {
    if (x != x) return x;
    x = std::abs(x);
    total = order == Order::inf ? std::max(total, x) : total + (order == Order::l2 ? x * x : x);
  }
  return order == Order::l2 ? std::sqrt(total) : total;
}

void check_primitives(Buffer in, DType out_dtype, Scaling scaling) {
  Buffer other(out_dtype, out_dtype == in.dtype ? 0 : in.numel), empty(in.dtype, 0);
  Buffer& out = out_dtype == in.dtype ? in : other;
  const std::vector<Entry> entries = {empty.into(empty), in.into(out), empty.into(empty)};
  const cpu::Schedule schedule(entries);

  const double limit = stored(scaling.clip_value, out_dtype);
  std::vector<double> values, raw, clamped;
  for (int64_t i = 0; i < in.numel; ++i) {
    values.push_back(in.get(i));
    raw.push_back(computed(values[i] * scaling.inv_scale, in.dtype));
    clamped.push_back(std::clamp(raw[i], -limit, limit));
  }
  for (Order order : {Order::l1, Order::l2, Order::inf}) {
    const Norms norms = schedule.reduce(order, scaling);
    CHECK(near(norms.raw, norm(raw, order)) && near(norms.clamped, norm(clamped, order)));
  }

  const Stats stats = schedule.stats()[1];
  const double length = norm(values, Order::l2);
  CHECK(near(std::sqrt(stats.sum_of_squares), length));
  CHECK(stats.zeros == std::count(values.begin(), values.end(), 0.0));
  CHECK(stats.nonfinite == in.numel - std::count_if(values.begin(), values.end(), is_finite));
  if (in.numel) {
    const auto [low, high] = std::minmax_element(values.begin(), values.end());
    CHECK(near(stats.min, length != length ? NAN : *low, 0));
    CHECK(near(stats.max, length != length ? NAN : *high, 0));
  }

  schedule.transform(scaling);
  for (int64_t i = 0; i < in.numel; ++i) {
    CHECK(near(out.get(i), stored(clamped[i] * scaling.factor, out_dtype), 0));
  }
}

void check_dense(DType from, DType to) {
  const Scaling scalings[] = {
      {1, kInfinity, 0.75}, {1, 0.3, 1}, {0.25, kInfinity, 0.375}, {4, 0.3, 0.75}, {}};
  const double specials[] = {0, NAN, kInfinity, -kInfinity}, sizes[] = {1, 1, 1e-6, 1e-30, 1e30};
  for (int64_t numel = 0; numel < 270; ++numel) {
    Buffer in(from, numel, sizes[rng() % (from == DType::float16 ? 3 : 5)]);
    if (numel && rng() % 2) in.set(rng() % numel, specials[rng() % 4]);
    check_primitives(in, to, scalings[rng() % 5]);
  }
  check_primitives(Buffer(from, kChunk + 1), to, scalings[1]);
  if (from == to) check_primitives(Buffer(from, 6 * kChunk + 77), to, scalings[3]);
}

// Long chunks need a list of megabytes, so their kernels are called directly.
void check_long_chunk(DType dtype, int64_t numel) {
  Buffer data(dtype, numel);
  std::vector<double> values;
  for (int64_t i = 0; i < numel; ++i) values.push_back(data.get(i));
  const int code = static_cast<int>(dtype);
  void* at = data.bytes.data();
  const ReduceKernels& kernels = FASTCLIP_KERNELS(reduce_kernels);
  CHECK(near(kernels.reduce[code](at, numel, Order::l1, {}).raw, norm(values, Order::l1)));
  CHECK(near(std::sqrt(kernels.stats[code](at, numel).sum_of_squares), norm(values, Order::l2)));
  FASTCLIP_KERNELS(transform_kernels).transform[code][code](at, at, numel, {1, 0.5, 1});
  FASTCLIP_KERNELS(transform_kernels).transform[code][code](at, at, numel, {1, kInfinity, 2});
  for (int64_t i = 0; i < numel; ++i) CHECK(data.get(i) == 2 * std::clamp(values[i], -0.5, 0.5));
}

void check_units(DType dtype) {
  constexpr int64_t kUnits = 3, kWidth = 37;
  Buffer weight(dtype, kUnits * kWidth), grad(dtype, kUnits * kWidth);
  cpu::clip_units(weight.into(weight), grad.into(grad), kUnits, 0.125, 1e-3);
  for (int64_t unit = 0; unit < kUnits; ++unit) {
    std::vector<double> weights, grads;
    for (int64_t i = unit * kWidth; i < (unit + 1) * kWidth; ++i) {
      weights.push_back(weight.get(i)), grads.push_back(grad.get(i));
    }
    const double tolerance = item_size(dtype) == 2 ? 0x1p-8 : 2e-6;
    CHECK(near(norm(grads, Order::l2), 0.125 * norm(weights, Order::l2), tolerance));
  }
}

void check_coalescing(DType dtype, int64_t size, int64_t rows, int64_t width) {
  Buffer values(dtype, rows * width);
  std::vector<int64_t> indices(2 * rows);
  std::map<std::pair<int64_t, int64_t>, std::vector<double>> sums;
  for (int64_t row = 0; row < rows; ++row) {
    indices[row] = rng() % 3 ? rng() % size : size - 1, indices[rows + row] = rng() % 2;
    auto& sum = sums[{indices[row], indices[rows + row]}];
    sum.resize(width);
    for (int64_t i = 0; i < width; ++i) sum[i] += values.get(row * width + i);
  }
  const cpu::RowGroups groups(indices.data(), rows, {size, 2});
  const int64_t count = groups.count();
  CHECK(count == static_cast<int64_t>(sums.size()));
  Buffer out(dtype, count * width);
  std::vector<int64_t> out_indices(2 * count);
  const Norms norms = groups.sum(values.bytes.data(), dtype, width, out_indices.data(),
                                 out.bytes.data(), Order::l2);
  std::vector<double> expected;
  int64_t group = 0;
  for (const auto& [index, sum] : sums) {
    CHECK(index == std::pair(out_indices[group], out_indices[count + group]));
    ++group;
    for (double x : sum) {
      expected.push_back(stored(x, dtype));
      CHECK(out.get(expected.size() - 1) == expected.back());
    }
  }
  CHECK(near(norms.raw, norm(expected, Order::l2)));
}

}  // namespace

int main() {
  set_thread_pool({on_two_threads, [](uint32_t* count) { return *count = 2, 0; }});
  for (Isa isa : {Isa::generic, Isa::avx2, Isa::avx512}) {
    if (cap_isa(isa) != isa) continue;
    for (DType dtype : kAll) {
      check_dense(dtype, dtype);
      if (item_size(dtype) == 2)
        check_dense(dtype, DType::float32), check_dense(DType::float32, dtype);
      for (int64_t numel : {kChunk + 1, kChunk + 511, 2 * kChunk}) check_long_chunk(dtype, numel);
      check_units(dtype);
      for (int64_t width : {0, 1, 33, 600}) check_coalescing(dtype, 5000, 200, width);
      check_coalescing(dtype, 7, 0, 4);
      check_coalescing(dtype, int64_t{1} << 61, 15000, 2);
      if (dtype == DType::float32) check_coalescing(dtype, 5000, 20001, 1);
    }
    std::printf("isa %d agrees\n", static_cast<int>(isa));
  }
}
