// From Python tensors to the entries that kernels take.
#pragma once

#include <optional>
#include <vector>

#include "python/dlpack_bridge.h"
#include "update.h"

namespace fastclip {

// Python's Usage, in fastclip/_backends/batch.py.
struct Usage {
  double order = 2;
  bool grads = false, writes = false, clamps = false, signs = false, widens = false, once = false;

  static Usage of(py::handle tuple);
};

inline bool is_kernel_order(double order) { return order == 2 || order == 1 || order == kInfinity; }

// Tensors that kernels point into.
using Kept = std::vector<py::object>;

// Plain dense floating-point tensors on one device. It keeps them alive, and is good for one call:
// the pointers are read when it is made.
struct TensorList {
  DLDevice device{kDLCPU, 0};
  std::vector<Entry> entries;
  // With these the entries are gradients, and the destinations are their weights, and those of
  // the gradients that get unscaled.
  Updates updates;
  Kept kept;  // What `updates` points into.
  // Each entry's index among the gathered tensors.
  std::vector<size_t> positions;
  py::list sources;
  py::list destinations;
  int64_t numel = 0;
  // The dtype of the norm: float64 if any destination is, bfloat16 if all are, else float32.
  DType norm_dtype = DType::bfloat16;
  bool writes_float16 = false;

  bool wide() const { return norm_dtype == DType::float64; }

  void add(py::handle source, const Entry& entry);
  // Whether two destinations share a byte. The kernels must then not write.
  bool overlaps() const;
  bool writes_to(uintptr_t address) const;

  // Tells autograd that the destinations were written.
  void mark_written() const;
};

// The one of `lists` that is on `device`. A new one has room for `room` entries.
TensorList& list_on(DLDevice device, std::vector<TensorList>& lists, size_t room);

// The tensors in the list `items`, or their gradients, if there are some and the kernels of one
// device may take them all. Anything else is for `collect` and `split`, which raise the errors.
std::optional<TensorList> direct_list(py::handle items, const Usage& usage, bool cpu_only);

}  // namespace fastclip
