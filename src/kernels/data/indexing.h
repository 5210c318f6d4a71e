#pragma once

#include <optional>

#include "core/strides.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// Elements that stand for those of a table, at the same place but for one axis, where an index gives the place.
struct IndexedShape {
  DType dtype;
  Sizes shape;
  int64_t axis;
  /// The table's size along that axis.
  int64_t extent;
  Sizes table_strides;
  Sizes index_strides;
  Sizes element_strides;
};

/// The first index that is negative or not below `extent`.
std::optional<int64_t> find_outside(const int64_t* indices, const LoopNest& nest, int64_t extent,
                                    const CpuContext& cpu);

/// Gathers and scatters in any layout. Where one index serves a whole run of elements, the run is moved at once.
class Indexing {
 public:
  /// A gather, or with an `op` a scatter. The loops follow the layout of whichever side is written.
  Indexing(const IndexedShape& shape, std::optional<ScatterOp> op, const CpuContext& cpu);

  static bool can_scatter(DType dtype, ScatterOp op);

  /// Returns false, with the work half done, if an index is out of range. Where a scatter's index repeats, the
  /// elements arrive in order.
  bool run(void* table, const int64_t* indices, void* elements) const;

  struct Run;

 private:
  bool run_part(std::byte* table, const int64_t* indices, std::byte* elements, Range range, Range owned) const;

  CpuContext cpu_;
  std::optional<ScatterOp> op_;
  DType dtype_;
  int64_t count_;
  int64_t extent_;
  int64_t axis_stride_;
  /// How many stretches of the loops write different places whatever the indices.
  int64_t blocks_ = 1;
  /// Over the table, the indices and the elements.
  LoopNest nest_;
  bool (*move_run_)(const Run&);
};

}  // namespace kiln::kernels
