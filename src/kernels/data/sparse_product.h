#pragma once

#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

struct SparseShape {
  int64_t table_rows;
  int64_t table_stride;
  int64_t columns;
  int64_t entries;
  int64_t rows;
  /// Whether a row is the largest of its terms, and not their sum.
  bool keeps_largest;
};

/// Each entry adds its weight times a row of a table to a row of the result, unless either index is negative.
struct SparseEntries {
  const int64_t* sources;
  /// Null if each row has the same number of entries, one row after another.
  const int64_t* targets;
  /// Null for ones.
  const float* weights;
};

/// A sparse matrix times a dense one: embedding bags, messages along a graph's edges, `roi_align`, and their gradients.
class SparseProduct {
 public:
  SparseProduct(const SparseShape& shape, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  /// Returns false if an index is too large.
  bool run(const float* table, SparseEntries entries, float* result, std::byte* scratch) const;

 private:
  bool group_by_target(SparseEntries& entries, std::byte* scratch) const;

  SparseShape shape_;
  CpuContext cpu_;
  ScratchPlan scratch_;
  Area<int64_t> starts_;
  Area<int64_t> sources_;
  Area<> weights_;
};

}  // namespace kiln::kernels
