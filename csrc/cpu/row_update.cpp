#include "cpu/row_update.h"

#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/plan.h"

namespace fastclip::cpu {
namespace {

enum Tensor { kGrad, kWeight, kExtra, kFirstSlot, kTensors = kFirstSlot + kMaxSlots };

// Rows lie anywhere, so the hardware cannot guess the next one. It does follow a long one.
constexpr int64_t kRowsAhead = 8, kBytesAhead = 512;
// Each row costs a miss in every tensor, so even a few are worth a thread.
constexpr int64_t kRowsPerThread = 256;
// A gradient of this many elements is made up in L1.
constexpr int64_t kSpread = 2048;

// One thread's part of the step. It hands the dense kernels whole packs where they lie, and what is
// left of a row in a copy.
class RowStepper {
 public:
  RowStepper(const Updates& updates, const SparseRows& rows, Scaling scaling)
      : own_(updates.parameters[0]),
        rows_(rows),
        plan_(updates, scaling),
        coded_(own_.form == Form::coded),
        unit_(coded_ ? kBlock : FASTCLIP_KERNELS(update_kernels).pack),
        stream_(stream_of(own_.steps ? *own_.steps : -1, own_.place, 0)) {
    plan_.prepare(own_);
    Rules::with(updates.rule, [&](auto rule) { scales_per_block_ = decltype(rule)::kSlots; });
    const int64_t size = item_size(own_.dtype), slot_sizes[] = {size, 4, 2, 1};
    tables_[kGrad] = {const_cast<void*>(rows.values), size};
    tables_[kWeight] = {own_.weight, size};
    tables_[kExtra] = {own_.extra, own_.form == Form::master ? 4 : 1};
    for (int k = 0; k < kMaxSlots; ++k) {
      tables_[kFirstSlot + k] = {own_.slots[k], slot_sizes[static_cast<int>(own_.form)]};
    }
  }

  void step_row(int64_t row) {
    if (row + kRowsAhead < rows_.count) fetch(row + kRowsAhead);
    // Units start where a dense step's do, so each element gets that step's bits.
    const int64_t begin = begin_of(row), end = begin + rows_.width;
    for (int64_t at = begin; at < end;) {
      const int64_t base = at & -unit_, whole = base == at ? (end - at) & -unit_ : 0;
      if (whole) {
        void* each[kTensors];
        for (int i = kWeight; i < kTensors; ++i) each[i] = tables_[i].at(at);
        each[kGrad] = tables_[kGrad].at(row * rows_.width + at - begin);
        run(each, at, whole, 0);
      } else if (!coded_) {
        step_in_a_copy(base, row, row + 1);
      } else if (row == 0 || begin_of(row - 1) + rows_.width <= base) {
        step_in_a_copy(base, row, rows_.count);  // The first row in a block steps them all.
      }
      at = base + (whole ? whole : unit_);
    }
  }

  // Steps every element of [begin, end), with a gradient of zero between the rows.
  void step_span(int64_t begin, int64_t end) {
    const int64_t size = tables_[kGrad].size;
    alignas(64) char grad[kSpread * sizeof(double)];
    const int64_t* keys = rows_.keys;
    int64_t row = std::lower_bound(keys, keys + rows_.count, begin / rows_.width) - keys;
    std::memset(grad, 0, sizeof grad);
    for (int64_t base = begin; base < end; base += kSpread) {
      const int64_t stop = std::min(end, base + kSpread);
      const auto spread = [&](int64_t source, int64_t at, int64_t count) {
        std::memcpy(grad + (at - base) * size, tables_[kGrad].at(source), count * size);
      };
      const int64_t next = for_each_piece(base, stop, row, rows_.count, spread);
      // Plan::step adds the offset again.
      const auto* shifted = reinterpret_cast<void*>(uintptr_t(grad) - base * size);
      plan_.step({shifted, nullptr, 0, own_.dtype, own_.dtype}, own_, base, stop - base);
      for_each_piece(base, stop, row, rows_.count, [&](int64_t, int64_t at, int64_t count) {
        std::memset(grad + (at - base) * size, 0, count * size);
      });
      row = next;
    }
  }

 private:
  struct Table {
    void* data;  // Null if it is not in use.
    int64_t size;

    char* at(int64_t element) const {
      return data ? static_cast<char*>(data) + element * size : nullptr;
    }
  };

  int64_t begin_of(int64_t row) const { return rows_.keys[row] * rows_.width; }

  void fetch(int64_t row) const {
    for (int i = kWeight; i < kTensors; ++i) {
      const char* first = tables_[i].at(begin_of(row));
      if (!first) continue;
      const int64_t bytes = std::min(kBytesAhead, rows_.width * tables_[i].size);
      for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(first + byte, 1);
      __builtin_prefetch(first + bytes - 1, 1);
    }
    if (coded_) __builtin_prefetch(own_.scales + begin_of(row) / kBlock * scales_per_block_, 1);
  }

  // Calls visit(place in the gradient, place in the table, length) for what each of the rows
  // [row, last) has in [begin, end). Returns the first row that goes beyond.
  template <class Visit>
  int64_t for_each_piece(int64_t begin, int64_t end, int64_t row, int64_t last, Visit visit) const {
    for (; row < last && begin_of(row) < end; ++row) {
      const int64_t first = begin_of(row), stop = first + rows_.width;
      const int64_t from = std::max(begin, first), to = std::min(end, stop);
      if (from < to) visit(row * rows_.width + from - first, from, to - from);
      if (stop > end) break;
    }
    return row;
  }

  void run(void* const* each, int64_t at, int64_t numel, uint32_t resting) const {
    Stretch stretch{each[kGrad], each[kWeight], each[kExtra], {}, nullptr, numel, 0, false};
    std::copy_n(each + kFirstSlot, kMaxSlots, stretch.slots);
    if (coded_) stretch.scales = own_.scales + at / kBlock * scales_per_block_;
    stretch.stream = stream_ + static_cast<uint32_t>(at / 2), stretch.resting = resting;
    plan_.run(stretch);
  }

  // Steps what the rows have of the unit at `base`. In a block, the other
  // elements' slots keep their values, but under a new scale.
  void step_in_a_copy(int64_t base, int64_t row, int64_t last) {
    void* each[kTensors];
    for (int i = 0; i < kTensors; ++i) {
      each[i] = copies_[i];
      if (tables_[i].data) std::memset(copies_[i], 0, unit_ * tables_[i].size);
    }
    const auto move = [&](int from, int to, int64_t at, int64_t count, bool in) {
      for (int i = from; i < to; ++i) {
        if (!tables_[i].data) continue;
        char *copy = copies_[i] + (at - base) * tables_[i].size, *own = tables_[i].at(at);
        std::memcpy(in ? copy : own, in ? own : copy, count * tables_[i].size);
      }
    };
    const int by_rows = coded_ ? kFirstSlot : kTensors;
    const int64_t end = std::min(base + unit_, rows_.cells * rows_.width);
    uint32_t resting = coded_ ? ~0u : 0;
    for_each_piece(base, end, row, last, [&](int64_t source, int64_t at, int64_t count) {
      const Table& grad = tables_[kGrad];
      std::memcpy(copies_[kGrad] + (at - base) * grad.size, grad.at(source), count * grad.size);
      move(kWeight, by_rows, at, count, /*in=*/true);
      resting &= ~(((uint64_t{1} << count) - 1) << (at - base));
    });
    move(by_rows, kTensors, base, end - base, /*in=*/true);
    run(each, base, unit_, resting);
    move(by_rows, kTensors, base, end - base, /*in=*/false);
    for_each_piece(base, end, row, last, [&](int64_t, int64_t at, int64_t count) {
      move(kWeight, by_rows, at, count, /*in=*/false);
    });
  }

  const Parameter& own_;
  const SparseRows& rows_;
  Plan plan_;
  bool coded_;
  int64_t unit_;
  uint32_t stream_;
  int scales_per_block_ = 0;
  Table tables_[kTensors];
  alignas(64) char copies_[kTensors][kBlock * sizeof(double)];
};

}  // namespace

void update_rows(const Updates& updates, const SparseRows& rows, Scaling scaling) {
  if (rows.moves_all) {
    const int64_t numel = rows.cells * rows.width;
    parallel_for((numel + kChunk - 1) / kChunk, 2, [&](int64_t begin, int64_t end) {
      RowStepper(updates, rows, scaling).step_span(begin * kChunk, std::min(numel, end * kChunk));
    });
  } else {
    const int64_t grain = std::clamp<int64_t>(kChunk / rows.width, 1, kRowsPerThread);
    parallel_for(rows.count, grain, [&](int64_t begin, int64_t end) {
      RowStepper stepper(updates, rows, scaling);
      for (int64_t row = begin; row < end; ++row) stepper.step_row(row);
    });
  }
  if (float* steps = updates.parameters[0].steps) *steps += 1;
}

}  // namespace fastclip::cpu
