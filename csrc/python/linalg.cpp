// The `linalg` submodule. fastclip/per_sample/_matrix/gram.py and rat/_cholesky.py call it.
#include "cpu/linalg.h"

#include <string>
#include <variant>

#include "python/dlpack_bridge.h"

namespace fastclip {
namespace {

// A float32 or float64 CPU tensor. The shape is copied, since a view lasts only as long as the GIL.
struct Array {
  py::object owner;
  void* data;
  bool is_double, contiguous = true;
  int64_t shape[3] = {1, 1, 1}, strides[3] = {};

  Array(py::handle tensor, int ndim, const char* name)
      : owner(py::reinterpret_borrow<py::object>(tensor)) {
    const DLTensor view = view_of(tensor);
    is_double = view.dtype.bits == 64;
    if (view.device.device_type != kDLCPU || view.ndim != ndim || view.dtype.code != kDLFloat ||
        (view.dtype.bits != 32 && !is_double)) {
      throw py::value_error(std::string(name) + " must be a float32 or float64 CPU tensor of " +
                            std::to_string(ndim) + " dimensions");
    }
    data = view.data;
    int64_t dense = 1;
    for (int d = ndim - 1; d >= 0; --d) {
      shape[d] = view.shape[d];
      strides[d] = view.strides ? view.strides[d] : dense;
      contiguous &= shape[d] == 1 || strides[d] == dense;
      dense *= shape[d];
    }
    // torch's lazy zeros have elements but no memory.
    contiguous = dense == 0 || (contiguous && data);
  }
};

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

Array square_matrix(py::handle tensor) {
  Array matrix(tensor, 2, "the matrix");
  require(matrix.contiguous && matrix.shape[0] == matrix.shape[1],
          "the matrix must be square and contiguous");
  return matrix;
}

// Calls work(the matrix's elements), without the GIL.
template <class Work>
auto with_elements(const Array& matrix, Work work) {
  const py::gil_scoped_release released;
  return matrix.is_double ? work(static_cast<double*>(matrix.data))
                          : work(static_cast<float*>(matrix.data));
}

cpu::Factor factor_of(const Array& array) {
  return {{array.data, array.is_double, array.strides[0], array.strides[2]},
          array.strides[1],
          array.data ? array.shape[2] : 0};
}

// A list of (left, right, constant), with its tensors kept alive.
struct Terms {
  std::vector<Array> alive;
  std::vector<cpu::GramTerm> terms;

  Terms(const py::iterable& listed, int64_t n) {
    for (py::handle item : listed) {
      const auto fields = item.cast<py::tuple>();
      require(fields.size() == 3, "a term must be (left, right, constant)");
      const Array left(fields[0], 3, "left"), right(fields[1], 3, "right");
      require(left.shape[0] == n && right.shape[0] == n && left.shape[1] == right.shape[1],
              "factors must be (samples, tokens, width), with a sample for each row of the matrix");
      terms.push_back({factor_of(left), factor_of(right), left.shape[1], fields[2].cast<double>()});
      alive.insert(alive.end(), {left, right});
    }
  }
};

void gram(py::handle out, const py::iterable& listed, bool add) {
  const Array matrix = square_matrix(out);
  const Terms given(listed, matrix.shape[0]);
  with_elements(matrix, [&](auto* to) { cpu::gram(given.terms, matrix.shape[0], to, add); });
}

void mirror(py::handle tensor) {
  const Array matrix = square_matrix(tensor);
  with_elements(matrix, [&](auto* elements) { cpu::mirror(matrix.shape[0], elements); });
}

struct Factorisation {
  std::variant<cpu::Cholesky<float>, cpu::Cholesky<double>> factor;
};

double* doubles_of(const Array& array, int64_t rows) {
  require(array.is_double && array.contiguous && array.shape[0] == rows,
          "vectors must be contiguous float64, with a row for each row of the matrix");
  return static_cast<double*>(array.data);
}

// `tensor` may be None. `wide` asks for a float64 factor.
Factorisation factorise(py::handle tensor, const py::iterable& listed, bool wide, py::handle scales,
                        double damping, py::handle diagonals) {
  const Array scale(scales, 1, "scale"), diagonal(diagonals, 1, "diagonal");
  const int64_t n = scale.shape[0];
  const double* by = doubles_of(scale, n);
  double* found = doubles_of(diagonal, n);
  const Terms given(listed, n);
  const void* elements = nullptr;
  if (!tensor.is_none()) {
    const Array matrix = square_matrix(tensor);
    require(matrix.shape[0] == n && matrix.is_double == wide,
            "the matrix must be of the factor's size and dtype");
    elements = matrix.data;
  }
  const py::gil_scoped_release released;
  const auto build = [&](auto* matrix) {
    return Factorisation{cpu::Cholesky(n, matrix, given.terms, by, damping, found)};
  };
  return wide ? build(static_cast<const double*>(elements))
              : build(static_cast<const float*>(elements));
}

void solve(const Factorisation& self, py::handle tensor) {
  const Array columns(tensor, 2, "columns");
  std::visit(
      [&](const auto& factor) {
        double* elements = doubles_of(columns, factor.size());
        const py::gil_scoped_release released;
        factor.solve(elements, columns.shape[1]);
      },
      self.factor);
}

}  // namespace

void bind_linalg(py::module_& m) {
  py::module_ linalg = m.def_submodule("linalg");
  linalg.def("gram", &gram);
  linalg.def("mirror", &mirror);
  py::class_<Factorisation>(linalg, "Cholesky").def(py::init(&factorise)).def("solve_", &solve);
}

}  // namespace fastclip
