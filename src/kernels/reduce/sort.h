#pragma once

#include "kernels/reduce/lanes.h"

namespace kiln::kernels {

/// Finds where the elements of some ranks are in each lane of float32, float64 or int64, and sorts no more than that
/// needs. The order is stable, with NaN largest.
class Sort {
 public:
  /// It gives `count` ranks in a row.
  Sort(const Lanes& lanes, bool descending, int64_t count, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  /// A lane's ranks start at `first_ranks[lane * step]`, and must all be below its length.
  void run(const void* x, const int64_t* first_ranks, int64_t step, int64_t* positions, std::byte* scratch) const;

 private:
  bool has_short_keys() const { return lanes_.dtype == DType::Float32 && lanes_.length <= INT32_MAX; }

  Lanes lanes_;
  bool descending_;
  int64_t count_;
  CpuContext cpu_;
  ScratchPlan scratch_;
  Area<std::byte> work_;
};

}  // namespace kiln::kernels
