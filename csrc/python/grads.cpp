// The `.grad` attributes of many parameters at once.
#include <vector>

#include "python/torch_state.h"

namespace fastclip {
namespace {

// Negative if it cannot be known, as for an inference tensor.
int64_t version_of(py::handle tensor) {
  if (torch.version.is_none()) return -1;
  try {
    return get(torch.version, tensor).cast<int64_t>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return -1;
  }
}

// A mark that changes when a gradient is replaced, or is written through torch.
//
// It holds no reference. A strong one would keep the memory that zero_grad means to free, and a
// weak one would make torch.utils.swap_tensors refuse the gradient.
py::bytes stamp(const py::list& parameters) {
  std::vector<int64_t> marks;
  marks.reserve(2 * parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const py::object item = parameters[i];
    const py::object grad = is_plain(item) ? get(torch.grad, item) : item.attr("grad");
    if (grad.is_none()) continue;
    marks.insert(marks.end(), {reinterpret_cast<intptr_t>(grad.ptr()), version_of(grad)});
  }
  return {reinterpret_cast<const char*>(marks.data()), marks.size() * sizeof(int64_t)};
}

// Sets `.grad` to None in an optimizer's groups. Freeing a gradient may run Python code, so the
// loops are the ones that hold their references.
py::object drop_grads(py::handle groups) {
  static const py::handle params = interned("params"), grad = interned("grad");
  const descrsetfunc set = Py_TYPE(torch.grad.ptr())->tp_descr_set;
  for (py::handle group : groups) {
    for (py::handle each : checked(PyObject_GetItem(group.ptr(), params.ptr()))) {
      if (is_plain(each)) {
        if (set(torch.grad.ptr(), each.ptr(), Py_None) != 0) throw py::error_already_set();
      } else if (!each.attr(grad).is_none()) {
        each.attr(grad) = py::none();
      }
    }
  }
  return py::none();
}

}  // namespace

void bind_grads(py::module_& m) {
  m.def("stamp", &stamp);
  def_fast<1>(m, "drop_grads", [](PyObject* const* args) { return drop_grads(args[0]); });
}

}  // namespace fastclip
