#include "python/gathered.h"

#include <vector>

#include "python/request.h"

namespace fastclip {
namespace {

constexpr int64_t kRowLength = sizeof(ranks::Row) / sizeof(double);

py::tuple join_ranks(const TensorList& list, py::handle tuple) {
  if (list.device.device_type != kDLCPU) throw py::value_error("the cpu kernels need CPU tensors");
  const auto [tables, grid] = Gathered(list, tuple);
  std::vector<ranks::Row> joined;
  ranks::Row total{};
  for (int row = 0; row < grid.rows; ++row) {
    ranks::Row sum{};
    for (int shard = 0; shard < grid.ranks_along(grid.sharded_dims(row)); ++shard) {
      sum = ranks::add(grid.order, sum, ranks::shard_of(tables, grid, row, shard));
    }
    joined.push_back(ranks::finished(grid.order, sum));
    total = ranks::add(grid.order, total, sum);
  }
  joined.push_back(ranks::finished(grid.order, total));
  const auto norm = static_cast<float>(joined.back().raw);
  return py::make_tuple(tensor_of({grid.rows + 1, kRowLength}, dlpack_dtype(DType::float64),
                                  joined.data(), joined.size()),
                        tensor_of({}, dlpack_dtype(DType::float32), &norm));
}

}  // namespace

Gathered::Gathered(const TensorList& list, py::handle tuple) {
  const py::tuple sizes = tuple.attr("sizes");
  bool fits = sizes.size() <= ranks::kMaxDims;
  for (size_t dim = 0; dim < ranks::kMaxDims; ++dim) {
    grid.sizes[dim] = dim < sizes.size() ? sizes[dim].cast<int>() : 1;
    fits &= grid.sizes[dim] > 0;
  }
  grid.rows = tuple.attr("rows").cast<int>();
  grid.sharded_rows = tuple.attr("sharded_rows").cast<int>();
  grid.order = order_of(tuple.attr("order").cast<double>());
  const Entry& entry = list.entries.at(0);
  if (!fits || entry.src_dtype != DType::float64 ||
      entry.numel != kRowLength * grid.rows * grid.ranks_along(~0)) {
    throw py::value_error("the ranks' tables do not fit their grid");
  }
  tables = static_cast<const ranks::Row*>(entry.src);
}

void bind_ranks(py::module_& m) { m.def("cpu_join_ranks", &join_ranks); }

}  // namespace fastclip
