// Which tensors the kernels can take.
#pragma once

#include <optional>

#include "python/dlpack_bridge.h"
#include "python/torch_state.h"

namespace fastclip {

// A tensor whose elements fill one run of memory.
struct Run {
  DLTensor view;
  int64_t numel;
  DType dtype;
};

// The number of elements, if they fill one run of memory in some order of the dimensions.
inline std::optional<int64_t> dense_numel(const DLTensor& view) {
  int64_t numel = 1;
  bool contiguous = true;
  for (int dim = view.ndim; dim-- > 0;) {
    contiguous &= view.shape[dim] == 1 || view.strides[dim] == numel;
    numel *= view.shape[dim];
  }
  if (contiguous || numel == 0) return numel;
  for (int64_t covered = 1; covered < numel;) {
    int dim = 0;
    while (dim < view.ndim && (view.shape[dim] == 1 || view.strides[dim] != covered)) ++dim;
    if (dim == view.ndim) return std::nullopt;
    covered *= view.shape[dim];
  }
  return numel;
}

inline bool same_layout(const DLTensor& a, const DLTensor& b) {
  if (a.ndim != b.ndim) return false;
  for (int dim = 0; dim < a.ndim; ++dim) {
    if (a.shape[dim] != b.shape[dim]) return false;
    if (a.shape[dim] > 1 && a.strides[dim] != b.strides[dim]) return false;
  }
  return true;
}

inline bool same_device(DLDevice a, DLDevice b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}

inline bool is_usable(const void* data, int64_t numel, int64_t item_bytes) {
  return (data || !numel) && !(reinterpret_cast<uintptr_t>(data) & (item_bytes - 1));
}

class Inspector {
 public:
  // `complex` tensors are taken as pairs of real numbers. If `signs` matter, a lazy negation or
  // conjugate is not taken.
  struct Takes {
    bool complex = false, signs = false;
  };
  explicit Inspector(Takes takes) : complex_(takes.complex), signs_(takes.signs) {}

  // A view of a plain strided tensor in the memory of the CPU or of a GPU.
  static std::optional<DLTensor> exported(py::handle tensor) {
    if (!is_plain(tensor) || (export_has_failed_ && !looks_exportable(tensor))) return std::nullopt;
    DLTensor view;
    try {
      view = view_of(tensor);
    } catch (const py::error_already_set&) {
      export_has_failed_ = true;
      return std::nullopt;
    }
    DLDevice& device = view.device;
    if (device.device_type == kDLCUDAHost || device.device_type == kDLROCMHost)
      device = {kDLCPU, 0};
    if (device.device_type != kDLCPU && device.device_type != kDLCUDA &&
        device.device_type != kDLROCM) {
      return std::nullopt;
    }
    return view;
  }

  std::optional<Run> run_of(py::handle tensor) const {
    const auto found = exported(tensor);
    if (!found) return std::nullopt;
    const DLTensor& view = *found;
    const bool complex = view.dtype.code == kDLComplex;
    const int bits = complex ? view.dtype.bits / 2 : view.dtype.bits;
    const bool real = view.dtype.code == kDLFloat || view.dtype.code == kDLBfloat;
    if (!(real || (complex && complex_)) || bits < 16) return std::nullopt;
    const DType dtype = view.dtype.code == kDLBfloat ? DType::bfloat16
                        : bits == 16                 ? DType::float16
                        : bits == 32                 ? DType::float32
                                                     : DType::float64;

    const auto numel = dense_numel(view);
    if (!numel || !is_usable(view.data, *numel, item_size(dtype))) return std::nullopt;
    if (signs_ && (holds(torch.is_neg, tensor) || (complex && holds(torch.is_conj, tensor)))) {
      return std::nullopt;
    }
    return Run{view, complex ? 2 * *numel : *numel, dtype};
  }

 private:
  static bool holds(py::handle method, py::handle tensor) {
    return checked(PyObject_CallOneArg(method.ptr(), tensor.ptr())).ptr() == Py_True;
  }

  static bool looks_exportable(py::handle tensor) {
    return get(torch.layout, tensor).is(torch.strided) &&
           (get(torch.is_cpu, tensor).ptr() == Py_True ||
            get(torch.is_cuda, tensor).ptr() == Py_True);
  }

  bool complex_, signs_;
  // Sparse, meta, nested and wrapped tensors refuse to be exported, which takes 500 us. Looking
  // first takes 70 ns a tensor, so only a process that has met one pays for that.
  static inline bool export_has_failed_ = false;
};

}  // namespace fastclip
