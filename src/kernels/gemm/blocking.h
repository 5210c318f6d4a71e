#pragma once

#include "kernels/gemm/layer.h"

namespace kiln::kernels {

struct ProductSizes {
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  /// How much of the depth one pass over a block covers, and in how many passes.
  int64_t block_depth;
  int64_t depth_blocks;
  /// Whether each task copies its own blocks of A, and of B, from lines that are far apart.
  bool gathers_a = false;
  bool gathers_b = false;
};

/// How a matrix product divides into tasks.
struct Blocking {
  int64_t row_blocks = 1;
  int64_t column_groups = 1;
  /// Above one, tasks sum parts of the depth and a second pass adds the parts.
  int64_t depth_parts = 1;
};

/// The division that a small cost model expects to finish first.
Blocking choose_blocking(const ProductSizes& sizes, const MatrixKernel& kernel, const CpuContext& cpu);

}  // namespace kiln::kernels
