// The running torch's types and attributes, and whether its operations are being watched.
#pragma once

#include "python/bindings.h"

namespace fastclip {

// Looked up once and never released, since they may outlive the interpreter's own shutdown.
struct TorchObjects {
  PyTypeObject* tensor;
  PyTypeObject* parameter;
  py::handle grad, layout, is_cpu, is_cuda, strided, is_neg, is_conj;
  py::handle increment_version, version;  // `version` is None if this torch has none to read.
};
extern TorchObjects torch;

// Takes over a new reference, or throws the pending Python error.
inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline bool is_plain(py::handle object) {
  return Py_TYPE(object.ptr()) == torch.tensor || Py_TYPE(object.ptr()) == torch.parameter;
}

inline py::handle interned(const char* name) {
  return checked(PyUnicode_InternFromString(name)).release();
}

// A plain tensor's attribute, without the lookup by name.
inline py::object get(py::handle descriptor, py::handle tensor) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor.ptr()));
  return checked(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), tensor.ptr(), type));
}

// False if the torch back end is forced, or if a tracer, a mode or a transform is active: none of
// those would see a write through a raw pointer.
bool kernels_allowed();
// The same, and false too if a GPU back end is forced.
bool cpu_kernels_allowed();

}  // namespace fastclip
