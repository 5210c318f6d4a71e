#pragma once

#include "core/strides.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// Each matrix is dense, by rows or by columns. Those of C are by rows.
struct SmallProductShape {
  /// Over A, B and C.
  LoopNest batch;
  int64_t rows;
  int64_t depth;
  int64_t columns;
  bool a_is_by_rows;
  bool b_is_by_rows;
};

/// Many products of matrices too small for a register tile, with one in each lane.
class SmallProducts {
 public:
  SmallProducts(SmallProductShape shape, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(const float* a, const float* b, float* c, std::byte* scratch) const;

 private:
  SmallProductShape shape_;
  CpuContext cpu_;
  ScratchPlan scratch_;
  Area<> elements_;
};

}  // namespace kiln::kernels
