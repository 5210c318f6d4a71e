#pragma once

#include "kernels/runtime/microkernels/operands.h"

// The vector code that reads and writes at indices.
namespace kiln::kernels {

/// A sparse matrix in CSR form times dense rows: row `i` of `y` is the sum of `weights[k]` times row `indices[k]` of
/// `x`, for `k` from `starts[i]` up to `starts[i + 1]`. A negative index adds nothing.
struct SparseRows {
  const int64_t* starts;
  const int64_t* indices;
  const float* weights;  // null for ones
  int64_t rows;
  Rows<const float> x;
  Rows<float> y;
  int64_t columns;
  /// What the sums start from. Only -0 leaves a lone -0 as it is.
  float zero = 0;
  /// Whether the rows of `x` are scattered over memory, and worth asking for ahead.
  bool is_far = false;
  /// Whether it keeps the largest term, or a NaN, in place of the sum.
  bool keeps_largest = false;
};

/// What a scatter makes of an element and the one that is in the table. NaN wins a maximum and a minimum.
enum class ScatterOp : uint8_t { Replace, Add, Multiply, Max, Min };

/// Picks the same columns of each row. Both sides are at least a vector wide, and the last vector of a row of `y`
/// overlaps the one before it. Each vector has a window, which is the first of a vector of columns of `x`, and a pick
/// within that for each lane. If no window holds them all, it is -1 and the picks count from the row's start.
struct ColumnSelection {
  const int32_t* windows;
  const int32_t* picks;
  Rows<const float> x;
  Rows<float> y;
  int64_t rows;
  int64_t columns;
};

/// Adds one block to another, whose rows may overlap.
struct BlockSum {
  Pixels<const float> from;
  Pixels<float> to;
  int64_t rows;
  int64_t columns;
};

struct LookupKernels {
  /// Whether all are from zero up to `extent`.
  bool (*are_below)(const int64_t* indices, int64_t count, int64_t extent);
  void (*sparse_rows)(const SparseRows&);
  void (*scatter_row)(ScatterOp, const float* arriving, int64_t count, float* row);
  void (*select_columns)(const ColumnSelection&);
  void (*add_block)(const BlockSum&);
};

}  // namespace kiln::kernels
