// A sparse gradient as the kernels take it: rows of `width` numbers, each with a flattened index.
#pragma once

#include "entry.h"

namespace fastclip {

// Rows to be summed: fastclip/_backends/runs.py says what each field is.
struct Runs {
  const void* values;
  void* sums;
  const int64_t *keys, *positions, *ranks;
  int64_t* distinct;
  int64_t rows, capacity, width, cells, tile;
  DType dtype;

  // A start for each sum and the end, and then a float64 row for each whole tile.
  int64_t workspace_bytes() const { return 8 * (capacity + 1 + rows / tile * width); }
};

// A gradient for an optimizer: fastclip/_backends/runs.py says what each field is.
struct SparseRows {
  const int64_t* keys;
  const void* values;
  int64_t count, cells, width;
  bool moves_all;

  // Enough for every aligned block of `block` elements that one row reaches into.
  FASTCLIP_HOST_DEVICE int64_t lanes(int block) const {
    return width % block ? (width + 2 * block - 2) / block * block : width;
  }
};

}  // namespace fastclip
