#include "cpu/clip.h"

#include <algorithm>
#include <array>

#include "cpu/parallel.h"
#include "cpu/plan.h"

namespace fastclip::cpu {
namespace {

// What starting on a tensor costs, in elements.
constexpr int64_t kTensorOverhead = 256;
// Waking a thread pays from about this many tasks each.
constexpr int64_t kGrain = 3, kUpdateGrain = 1;

// A list of this size comes from memory, and takes long chunks. Short ones divide more evenly.
constexpr int64_t kLargeListBytes = 8 << 20;

int index(DType dtype) { return static_cast<int>(dtype); }

const void* source(const Entry& entry, int64_t offset) {
  return static_cast<const char*>(entry.src) + offset * item_size(entry.src_dtype);
}

// `scaling` for each destination dtype.
std::array<Scaling, kDTypes> scalings_by_dtype(Scaling scaling) {
  std::array<Scaling, kDTypes> scalings{scaling, scaling, scaling, scaling};
  if (scaling.clip_value == kInfinity) return scalings;
  for (int dtype = 0; dtype < kDTypes; ++dtype) {
    scalings[dtype].clip_value =
        FASTCLIP_KERNELS(transform_kernels).round[dtype](scaling.clip_value);
  }
  return scalings;
}

double max_or_nan(double a, double b) { return a > b || a != a ? a : b; }

}  // namespace

void accumulate(Sums& total, Sums part, Order order) {
  if (order == Order::inf) {
    total = {max_or_nan(total.raw, part.raw), max_or_nan(total.clamped, part.clamped)};
  } else {
    total = {total.raw + part.raw, total.clamped + part.clamped};
  }
}

Norms norms_of(Sums sums, Order order) {
  if (order != Order::l2) return {sums.raw, sums.clamped};
  return {std::sqrt(sums.raw), std::sqrt(sums.clamped)};
}

Sums reduce_run(const void* src, int64_t numel, DType dtype, Order order) {
  const auto kernel = FASTCLIP_KERNELS(reduce_kernels).reduce[index(dtype)];
  Sums sums;
  for (int64_t offset = 0; offset < numel; offset += kChunk) {
    const void* chunk = static_cast<const char*>(src) + offset * item_size(dtype);
    accumulate(sums, kernel(chunk, std::min(kChunk, numel - offset), order, {}), order);
  }
  return sums;
}

int64_t Schedule::chunk_of(const Entry& entry) const {
  return large_ ? kLongChunkBytes / item_size(entry.src_dtype) : kChunk;
}

Schedule::Schedule(const std::vector<Entry>& entries) : entries_(entries) {
  int64_t bytes = 0;
  for (const Entry& entry : entries) bytes += entry.numel * item_size(entry.src_dtype);
  large_ = bytes >= kLargeListBytes;
  cursors_.reserve(16);
  int64_t work = kChunk, chunk = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    const int64_t length = chunk_of(entries[i]);
    for (int64_t offset = 0; offset < entries[i].numel; offset += length, ++chunk) {
      // Empty tasks follow a long chunk, so that equal ranges of tasks are equal work.
      for (; work >= kChunk; work -= kChunk) cursors_.push_back({i, offset, chunk});
      work += std::min(length, entries[i].numel - offset) + kTensorOverhead;
    }
  }
  cursors_.push_back({entries.size(), 0, chunk});
}

// Calls visit(entry, offset, numel, chunk) for the task's chunks, in order.
template <class Visit>
void Schedule::for_each_chunk(int64_t task, Visit visit) const {
  for (Cursor at = cursors_[task]; at.chunk < cursors_[task + 1].chunk; ++at.chunk) {
    while (at.offset >= entries_[at.entry].numel) ++at.entry, at.offset = 0;
    const Entry& entry = entries_[at.entry];
    visit(entry, at.offset, std::min(chunk_of(entry), entry.numel - at.offset), at.chunk);
    at.offset += chunk_of(entry);
  }
}

Norms Schedule::reduce(Order order, Scaling scaling) const {
  const ReduceKernels& kernels = FASTCLIP_KERNELS(reduce_kernels);
  const auto scalings = scalings_by_dtype(scaling);
  std::vector<Sums> partials(tasks());
  parallel_for(tasks(), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      for_each_chunk(task, [&](const Entry& entry, int64_t offset, int64_t numel, int64_t) {
        const Sums sums = kernels.reduce[index(entry.src_dtype)](
            source(entry, offset), numel, order, scalings[index(entry.dst_dtype)]);
        accumulate(partials[task], sums, order);
      });
    }
  });
  Sums total;
  for (Sums partial : partials) accumulate(total, partial, order);
  return norms_of(total, order);
}

std::vector<Stats> Schedule::stats() const {
  const ReduceKernels& kernels = FASTCLIP_KERNELS(reduce_kernels);
  std::vector<Stats> partials(cursors_.back().chunk);
  parallel_for(tasks(), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      for_each_chunk(task, [&](const Entry& entry, int64_t offset, int64_t numel, int64_t chunk) {
        partials[chunk] = kernels.stats[index(entry.src_dtype)](source(entry, offset), numel);
      });
    }
  });
  std::vector<Stats> totals(entries_.size());
  auto partial = partials.begin();
  for (size_t i = 0; i < entries_.size(); ++i) {
    Stats& total = totals[i];
    for (int64_t left = entries_[i].numel; left > 0; left -= chunk_of(entries_[i]), ++partial) {
      total.sum_of_squares += partial->sum_of_squares;
      total.min = -max_or_nan(-total.min, -partial->min);
      total.max = max_or_nan(total.max, partial->max);
      total.zeros += partial->zeros;
      total.nonfinite += partial->nonfinite;
    }
  }
  return totals;
}

void Schedule::transform(Scaling scaling) const {
  const bool identity = scaling.is_identity();
  const auto in_place = [](const Entry& entry) { return entry.dst == entry.src; };
  if (identity && std::all_of(entries_.begin(), entries_.end(), in_place)) return;

  const TransformKernels& kernels = FASTCLIP_KERNELS(transform_kernels);
  const auto scalings = scalings_by_dtype(scaling);
  parallel_for(tasks(), kGrain, [&](int64_t begin, int64_t end) {
    // Backwards, because a reduce has just left this thread's last chunks in its cache.
    for (int64_t task = end; task-- > begin;) {
      for_each_chunk(task, [&](const Entry& entry, int64_t offset, int64_t numel, int64_t) {
        if (identity && in_place(entry)) return;
        void* dst = static_cast<char*>(entry.dst) + offset * item_size(entry.dst_dtype);
        kernels.transform[index(entry.src_dtype)][index(entry.dst_dtype)](
            source(entry, offset), dst, numel, scalings[index(entry.dst_dtype)]);
      });
    }
  });
}

void Schedule::update(const Updates& updates, const Verdict& verdict) const {
  const Scaling unscaling{verdict.scaling.inv_scale};
  if (verdict.skipped && unscaling.is_identity()) return;
  const TransformKernels& kernels = FASTCLIP_KERNELS(transform_kernels);
  parallel_for(tasks(), kUpdateGrain, [&](int64_t begin, int64_t end) {
    Plan plan(updates, verdict.scaling);
    for (int64_t task = end; task-- > begin;) {
      for_each_chunk(task, [&](const Entry& entry, int64_t offset, int64_t numel, int64_t) {
        const Parameter& parameter = updates.parameters[&entry - entries_.data()];
        if (!verdict.skipped) plan.step(entry, parameter, offset, numel);
        if (!entry.dst || unscaling.is_identity()) return;
        void* grad = static_cast<char*>(entry.dst) + offset * item_size(entry.src_dtype);
        const int dtype = index(entry.src_dtype);
        kernels.transform[dtype][dtype](grad, grad, numel, unscaling);
      });
    }
  });
  for (const Parameter& parameter : updates.parameters) {
    if (parameter.steps && !verdict.skipped) *parameter.steps += 1;
  }
}

}  // namespace fastclip::cpu
