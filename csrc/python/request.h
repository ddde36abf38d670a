// From Python's Request, in fastclip/_backends/batch.py, to what the kernels take.
#pragma once

#include "python/tensor_list.h"
#include "threshold.h"

namespace fastclip {

// Throws ValueError unless `order` is 1, 2 or infinity.
Order order_of(double order);

// `value` is a number or a one-element tensor. With `gpu`, a tensor that is not on the host is left
// for that list's kernels to read, and `kept` must then outlive their launch.
Scalar scalar_of(py::handle value, const TensorList* gpu, Kept& kept);

// The memory of what Batch.reduce returned.
const Norms* norms_in(py::handle tensor, DLDevice device);

struct Call {
  Request request;
  Thresholds thresholds;
  bool writes = false;
  Kept kept;

  Call() = default;
  // Without `gpu`, it is for the CPU.
  explicit Call(py::handle tuple, const TensorList* gpu = nullptr);
};

}  // namespace fastclip
