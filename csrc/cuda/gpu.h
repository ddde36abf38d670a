// The CUDA back end as its callers see it. Nothing here needs the toolkit's headers.
#pragma once

#include <cstddef>
#include <vector>

#include "ranks.h"
#include "rows.h"
#include "threshold.h"
#include "update.h"

namespace fastclip::cuda {

// Where a call leaves its findings, in the GPU's memory. Null pointers are skipped.
struct Results {
  Norms* norms = nullptr;
  // These four are of `dtype`.
  void* raw_norm = nullptr;
  void* total_norm = nullptr;
  void* max_norm = nullptr;
  void* final_norm = nullptr;
  bool* found_inf = nullptr;
  bool* skipped = nullptr;
  float* found_inf_float = nullptr;
  DType dtype = DType::float32;
};

// One tensor's statistics. `min` and `max` are NaN if an element is.
struct TensorStats {
  double sum_of_squares, min, max, zeros, nonfinite;
};

using Entries = std::vector<Entry>;

// The kernels on one GPU, which must be the calling thread's current one. Each call queues work on
// `stream` and returns, or throws std::runtime_error. `entries` is never empty. A workspace needs
// no initial value, and must stay reserved until the stream has passed that work.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual bool is_current() const = 0;
  virtual size_t workspace_bytes(const Updates& updates) const = 0;
  virtual size_t stats_workspace_bytes(size_t entries) const = 0;

  // Measures, decides and fills `results`. If `writes`, it then transforms or updates. Under a
  // threshold, `results` must have the norms and the flags.
  virtual void run(const Entries& entries, const Updates& updates, const Request& request,
                   const Thresholds& thresholds, const Results& results, bool writes,
                   void* workspace, void* stream) const = 0;
  virtual void decide(const Norms* norms, const Request& request, const Thresholds& thresholds,
                      const Results& results, void* stream) const = 0;
  // It needs a workspace only for `updates`.
  virtual void transform(const Entries& entries, const Updates& updates, const Request& request,
                         void* workspace, void* stream) const = 0;
  virtual void stats(const Entries& entries, TensorStats* rows, void* workspace,
                     void* stream) const = 0;
  // `joined` gets each row and then their total. If `asserts`, a conflict ends the process.
  virtual void join_ranks(const ranks::Row* tables, const ranks::Grid& grid, ranks::Row* joined,
                          float* norm, bool asserts, void* stream) const = 0;
  // An index out of range is a device-side assertion.
  virtual void sum_runs(const Runs& runs, void* workspace, void* stream) const = 0;
  // `transform` for the first parameter, with `rows` as its gradient.
  virtual void update_rows(const Updates& updates, const SparseRows& rows, const Request& request,
                           void* stream) const = 0;
};

// The caller owns the result. It has C linkage so that the tests can look up an emulated build's.
extern "C" Gpu* fastclip_open_gpu(int index);

}  // namespace fastclip::cuda
