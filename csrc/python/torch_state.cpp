#include "python/torch_state.h"

namespace fastclip {

TorchObjects torch;

namespace {

py::handle forced_backend, watchers, function_mode_enabled, only_device_modes;
py::handle forward_ad, dual_level;

py::handle keep(py::object object) { return object.release(); }

bool says_yes(py::handle function) {
  return PyObject_IsTrue(checked(PyObject_CallNoArgs(function.ptr())).ptr()) != 0;
}

bool watched() {
  if (!watchers) return true;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(watchers.ptr()); ++i) {
    if (says_yes(PyTuple_GET_ITEM(watchers.ptr(), i))) return true;
  }
  if (PyLong_AsLong(py::getattr(forward_ad, dual_level).ptr()) >= 0) return true;
  return says_yes(function_mode_enabled) && !says_yes(only_device_modes);
}

py::object forced() {
  PyObject* name = nullptr;
  PyContextVar_Get(forced_backend.ptr(), nullptr, &name);
  return checked(name);
}

bool is_named(py::handle backend, const char* name) {
  return !backend.is_none() && PyUnicode_CompareWithASCIIString(backend.ptr(), name) == 0;
}

}  // namespace

bool kernels_allowed() { return !is_named(forced(), "torch") && !watched(); }

bool cpu_kernels_allowed() {
  const py::object backend = forced();
  return (backend.is_none() || is_named(backend, "cpu")) && !watched();
}

void bind_torch_state(py::module_& m) {
  const auto module = py::module_::import("torch");
  const py::handle tensor = keep(module.attr("Tensor"));
  torch = {reinterpret_cast<PyTypeObject*>(tensor.ptr()),
           reinterpret_cast<PyTypeObject*>(keep(module.attr("nn").attr("Parameter")).ptr()),
           keep(tensor.attr("grad")),
           keep(tensor.attr("layout")),
           keep(tensor.attr("is_cpu")),
           keep(tensor.attr("is_cuda")),
           keep(module.attr("strided")),
           keep(tensor.attr("is_neg")),
           keep(tensor.attr("is_conj")),
           {},
           {}};

  // fastclip/_backends/choice.py calls these when it is imported, with fastclip/_torch.py's finds.
  m.def(
      "connect",
      [](py::object backend, py::object increment_version, py::object version) {
        forced_backend = keep(std::move(backend));
        torch.increment_version = keep(std::move(increment_version));
        torch.version = keep(std::move(version));
      },
      py::arg("backend"), py::arg("increment_version"), py::arg("version"));
  // Until this is called, no kernel is allowed.
  m.def(
      "watch",
      [](py::tuple tests, py::object has_modes, py::object modes_are_harmless, py::object module,
         const char* level) {
        watchers = keep(std::move(tests));
        function_mode_enabled = keep(std::move(has_modes));
        only_device_modes = keep(std::move(modes_are_harmless));
        forward_ad = keep(std::move(module));
        dual_level = interned(level);
      },
      py::arg("tests"), py::arg("has_modes"), py::arg("modes_are_harmless"), py::arg("forward_ad"),
      py::arg("level"));
  m.def("kernels_allowed", &kernels_allowed);
  m.def("cpu_kernels_allowed", &cpu_kernels_allowed);
}

}  // namespace fastclip
