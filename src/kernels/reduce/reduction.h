#pragma once

#include "kernels/reduce/lanes.h"

namespace kiln::kernels {

/// Reduces each lane of any dtype to one number of `result_dtype`, a tile at a time.
class Reduction {
 public:
  Reduction(ReductionOp op, const Lanes& lanes, DType result_dtype, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(const void* x, void* y, std::byte* scratch) const;

 private:
  template <class Number>
  class Worker;

  /// With no inner axis, neighbouring lanes are the rows of a tile. Otherwise they are its columns.
  bool has_rows() const { return lanes_.inner == 1; }
  int64_t neighbours() const { return has_rows() ? lanes_.outer : lanes_.inner; }

  ReductionOp op_;
  Lanes lanes_;
  DType result_dtype_;
  /// What the vector code works in.
  DType dtype_;
  CpuContext cpu_;
  /// A tile is `tile_length_` of each lane of a strip.
  int64_t strip_lanes_;
  int64_t tile_length_;
  int64_t strips_;
  /// Lanes that are too few for the threads are cut into parts.
  int64_t parts_;
  ScratchPlan scratch_;
  Area<int64_t> converted_;
  Area<int64_t> totals_;
  Area<int64_t> positions_;
  Area<int64_t> part_totals_;
  Area<int64_t> part_positions_;
};

}  // namespace kiln::kernels
