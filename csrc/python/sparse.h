// From the tuples of fastclip/_backends/runs.py to what the kernels take.
#pragma once

#include "python/tensor_list.h"
#include "rows.h"

namespace fastclip {

// `list` has the stored rows, and then the tensor for their sums.
Runs runs_of(const TensorList& list, py::tuple runs, py::handle distinct);

// For the first parameter of `list`.
SparseRows sparse_rows_of(const TensorList& list, py::tuple rows);

}  // namespace fastclip
