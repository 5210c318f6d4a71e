#pragma once

#include "core/strides.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// Adds up windows where they overlap, as `fold` and `istft` do. The result is dense planes.
class OverlapAdd {
 public:
  /// `planes` has the windows' strides from plane to plane. `windows` has their strides within one, and then the
  /// plane's own, over at least two axes.
  OverlapAdd(LoopNest planes, const LoopNest& windows, int64_t plane_size, const CpuContext& cpu);
  void run(const float* windows, float* planes) const;

 private:
  CpuContext cpu_;
  LoopNest planes_;
  int64_t plane_size_;
  /// Ends with the rows and columns of the blocks that are added.
  LoopNest windows_;
};

}  // namespace kiln::kernels
