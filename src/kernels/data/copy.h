#pragma once

#include "core/strides.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// Copies between any two layouts of one shape, for elements of any width.
class Copy {
 public:
  Copy(int64_t width, const Sizes& shape, const Sizes& from_strides, const Sizes& to_strides, const CpuContext& cpu);
  void run(const void* from, void* to) const;

 private:
  void run_planes(const std::byte* from, std::byte* to) const;
  void copy_block(const std::byte* from, std::byte* to, int64_t rows, int64_t columns) const;

  CpuContext cpu_;
  int64_t width_;
  int64_t count_;
  /// Ends with the rows and columns of the blocks that are copied.
  LoopNest nest_;
  /// All but its last two axes.
  LoopNest planes_;
  int64_t block_rows_;
  int64_t block_columns_;
};

}  // namespace kiln::kernels
