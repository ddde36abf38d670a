// Binds the kernels for sparse gradients. The tensors are contiguous.
#include "python/sparse.h"

#include <pybind11/stl.h>

#include "cpu/coalesce.h"
#include "cpu/decide.h"
#include "cpu/row_update.h"
#include "python/inspector.h"
#include "python/request.h"

namespace fastclip {
namespace {

int64_t* indices_of(py::handle tensor, int64_t dims, int64_t rows) {
  const DLTensor view = view_of(tensor);
  const bool fits = view.dtype.code == kDLInt && view.dtype.bits == 64 && view.ndim == 2 &&
                    view.shape[0] == dims && view.shape[1] == rows;
  if (!fits) throw py::value_error("a sparse gradient's indices do not match its shape");
  return static_cast<int64_t*>(view.data);
}

bool is_beside(const DLTensor& view, const TensorList& list) {
  const auto type = view.device.device_type;
  const bool pinned = type == kDLCUDAHost || type == kDLROCMHost;
  return same_device(pinned ? DLDevice{kDLCPU, 0} : view.device, list.device);
}

int64_t* vector_of(py::handle tensor, int64_t length, const TensorList& beside) {
  const DLTensor view = view_of(tensor);
  const bool fits = view.dtype.code == kDLInt && view.dtype.bits == 64 && view.ndim == 1 &&
                    dense_numel(view) == length && is_beside(view, beside);
  if (!fits) throw py::value_error("a sparse gradient's indices do not match its values");
  return static_cast<int64_t*>(view.data);
}

cpu::RowGroups make_groups(py::handle indices, int64_t rows, std::vector<int64_t> sizes) {
  const int64_t* data = indices_of(indices, static_cast<int64_t>(sizes.size()), rows);
  py::gil_scoped_release released;
  return {data, rows, std::move(sizes)};
}

// `values` lists the stored rows, then the tensor for their sums.
py::object sum(const cpu::RowGroups& groups, const TensorList& values, py::handle out_indices,
               std::optional<double> order) {
  const Entry &from = values.entries.at(0), &to = values.entries.at(1);
  const int64_t width = groups.rows() ? from.numel / groups.rows() : 0;
  if (from.numel != groups.rows() * width || to.numel != groups.count() * width ||
      from.src_dtype != to.src_dtype) {
    throw py::value_error("a sparse gradient's values do not match its indices");
  }
  int64_t* indices = indices_of(out_indices, groups.dims(), groups.count());
  const auto kind = order ? std::optional(order_of(*order)) : std::nullopt;
  Norms norms;
  {
    py::gil_scoped_release released;
    norms = groups.sum(from.src, from.src_dtype, width, indices, to.dst, kind);
  }
  return order ? tensor_of({2}, dlpack_dtype(DType::float64), &norms) : py::none();
}

void transform_rows(const TensorList& list, py::handle tuple, py::tuple gradient) {
  const Request request = Call(tuple).request;
  const Verdict verdict = cpu::verdict_on(request, request.total_norm.value);
  const SparseRows rows = sparse_rows_of(list, gradient);
  list.mark_written();
  py::gil_scoped_release released;
  if (!verdict.skipped) cpu::update_rows(list.updates, rows, verdict.scaling);
}

}  // namespace

Runs runs_of(const TensorList& list, py::tuple runs, py::handle distinct) {
  const Entry &from = list.entries.at(0), &to = list.entries.at(1);
  const int64_t rows = py::len(runs[0]), capacity = py::len(distinct);
  const int64_t width = rows < 2 ? 0 : from.numel / rows;
  if (!width || from.numel != rows * width || to.numel != capacity * width) {
    throw py::value_error("a sparse gradient's values do not match its indices");
  }
  return {from.src,
          to.dst,
          vector_of(runs[0], rows, list),
          vector_of(runs[1], rows, list),
          vector_of(runs[2], rows - 1, list),
          vector_of(distinct, capacity, list),
          rows,
          capacity,
          width,
          runs[3].cast<int64_t>(),
          runs[4].cast<int64_t>(),
          from.src_dtype};
}

SparseRows sparse_rows_of(const TensorList& list, py::tuple rows) {
  const int64_t count = py::len(rows[0]), cells = rows[2].cast<int64_t>(),
                width = rows[3].cast<int64_t>();
  const DLTensor values = view_of(rows[1]);
  const bool fits = width > 0 && cells * width <= list.entries.at(0).numel &&
                    dense_numel(values) == count * width && is_beside(values, list) &&
                    values.dtype.bits == 8 * item_size(list.updates.parameters.at(0).dtype);
  if (!fits) throw py::value_error("a sparse gradient does not match its parameter");
  return {vector_of(rows[0], count, list), values.data, count, cells, width, rows[4].cast<bool>()};
}

void bind_sparse(py::module_& m) {
  m.def("cpu_transform_rows", &transform_rows);
  py::class_<cpu::RowGroups>(m, "RowGroups")
      .def(py::init(&make_groups))
      .def_property_readonly("count", &cpu::RowGroups::count)
      .def("sum", &sum);
}

}  // namespace fastclip
