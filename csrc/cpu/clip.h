// The primitives over a list of tensors. No result depends on the number of threads.
#pragma once

#include <vector>

#include "cpu/chunk.h"

namespace fastclip::cpu {

class Schedule {
 public:
  // `entries` must outlive the schedule.
  explicit Schedule(const std::vector<Entry>& entries);

  // Ignores `scaling.factor`.
  Norms reduce(Order order, Scaling scaling) const;
  std::vector<Stats> stats() const;
  void transform(Scaling scaling) const;
  // Unless the step is skipped, steps the weights by the scaled gradients and counts the step.
  // Either way it unscales the gradients that have a destination.
  void update(const Updates& updates, const Verdict& verdict) const;

 private:
  // Where a task starts. A task is one chunk of a large tensor, or several small tensors, or
  // nothing. The last cursor marks the end.
  struct Cursor {
    size_t entry;
    int64_t offset;
    int64_t chunk;
  };

  int64_t tasks() const { return static_cast<int64_t>(cursors_.size()) - 1; }
  int64_t chunk_of(const Entry& entry) const;
  template <class Visit>
  void for_each_chunk(int64_t task, Visit visit) const;

  const std::vector<Entry>& entries_;
  std::vector<Cursor> cursors_;
  bool large_;
};

// Folds `part` into `total`, keeping NaN.
void accumulate(Sums& total, Sums part, Order order);
Norms norms_of(Sums sums, Order order);

// Schedule::reduce for one run of any length, on the calling thread.
Sums reduce_run(const void* src, int64_t numel, DType dtype, Order order);

}  // namespace fastclip::cpu
