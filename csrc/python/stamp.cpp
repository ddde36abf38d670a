// Whether some parameters' gradients are still the tensors that they were, and unwritten since.
#include <vector>

#include "python/torch_state.h"

namespace fastclip {
namespace {

class Stamp {
 public:
  explicit Stamp(const py::list& parameters) {
    marks_.reserve(parameters.size());
    for_each_grad(parameters, [&](const py::object& grad) {
      // A strong reference would keep the memory that zero_grad means to free.
      marks_.push_back({checked(PyWeakref_NewRef(grad.ptr(), nullptr)), version_of(grad)});
    });
  }

  bool matches(const py::list& parameters) const {
    size_t seen = 0;
    bool same = true;
    for_each_grad(parameters, [&](const py::object& grad) {
      same = same && seen < marks_.size() && marks_[seen].tensor().is(grad) &&
             marks_[seen].version == version_of(grad) && marks_[seen].version >= 0;
      ++seen;
    });
    return same && seen == marks_.size();
  }

 private:
  struct Mark {
    py::object tensor;
    long long version;
  };

  template <class Visit>
  static void for_each_grad(const py::list& parameters, Visit visit) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      const py::object parameter = parameters[i];
      const py::object grad =
          is_plain(parameter) ? get(torch.grad, parameter) : parameter.attr("grad");
      if (!grad.is_none()) visit(grad);
    }
  }

  // Negative if it cannot be known, as for an inference tensor.
  static long long version_of(py::handle tensor) {
    if (torch.version.is_none()) return -1;
    try {
      return get(torch.version, tensor).cast<long long>();
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      return -1;
    }
  }

  std::vector<Mark> marks_;
};

}  // namespace

void bind_stamp(py::module_& m) {
  py::class_<Stamp>(m, "Stamp").def(py::init<const py::list&>()).def("matches", &Stamp::matches);
}

}  // namespace fastclip
