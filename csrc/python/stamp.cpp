// A mark that changes when some parameters' gradients are replaced, or are written through torch.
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

}  // namespace

void bind_stamp(py::module_& m) { m.def("stamp", &stamp); }

}  // namespace fastclip
