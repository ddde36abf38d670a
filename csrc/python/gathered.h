// The arguments of Batch.join_ranks, checked.
#pragma once

#include "python/tensor_list.h"
#include "ranks.h"

namespace fastclip {

struct Gathered {
  const ranks::Row* tables;
  ranks::Grid grid;

  // `grid` is the Grid of fastclip/_backends/ranks.py.
  Gathered(const TensorList& list, py::handle grid);
};

}  // namespace fastclip
