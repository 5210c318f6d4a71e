#pragma once

#include "kernels/runtime/cpu_context.h"
#include "kiln/tensor.h"

namespace kiln::kernels {

enum class ReductionOp : uint8_t { Sum, Max, Min, ArgMax, ArgMin, CumSum, Ascending, Descending };

/// A dense array as [outer, length, inner], reduced along the middle axis. A lane is one run along it.
struct ReductionShape {
  DType dtype;
  int64_t outer;
  int64_t length;
  int64_t inner;
  /// How many of each lane's sorted positions anybody reads.
  int64_t wanted;
};

/// Reduces, scans or sorts each lane. NaN wins a maximum and a minimum and sorts last; the first of equals leads.
class Reduction {
 public:
  Reduction(ReductionOp op, const ReductionShape& shape, const CpuContext& cpu);

  static bool takes(DType dtype);
  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(const void* x, void* y, std::byte* scratch) const;

 private:
  template <class T>
  void run_as(const T* x, void* y, std::byte* scratch) const;

  ReductionOp op_;
  ReductionShape shape_;
  CpuContext cpu_;
  ScratchPlan scratch_;
  Area<std::byte> entries_;
};

}  // namespace kiln::kernels
