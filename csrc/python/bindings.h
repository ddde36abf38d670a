#pragma once

#include <pybind11/pybind11.h>

namespace fastclip {

namespace py = pybind11;

void bind_torch_state(py::module_& m);
void bind_tensor_list(py::module_& m);
void bind_update_list(py::module_& m);
void bind_grads(py::module_& m);
void bind_cpu(py::module_& m);
void bind_ranks(py::module_& m);
void bind_sparse(py::module_& m);
void bind_cuda(py::module_& m);
void bind_linalg(py::module_& m);

// Defines a function of positional arguments without pybind11's dispatch. A clip follows a backward
// pass, so it runs from cold caches, where that costs as much as a small network's arithmetic.
template <Py_ssize_t kArguments, class Lambda>
void def_fast(py::module_& m, const char* name, Lambda lambda) {
  static const Lambda body = lambda;
  const auto call = +[](PyObject*, PyObject* const* args, Py_ssize_t count) -> PyObject* {
    try {
      if (count != kArguments) throw py::type_error("wrong number of arguments");
      return py::object(body(args)).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const py::builtin_exception& error) {
      error.set_error();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef methods[] = {
      {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL,
       nullptr},
      {}};
  if (PyModule_AddFunctions(m.ptr(), methods) != 0) throw py::error_already_set();
}

}  // namespace fastclip
