#pragma once

#include <optional>

#include "core/strides.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// What each result position reads along one axis of `extent` positions: a sparse matrix in CSR form.
struct AxisMap {
  int64_t extent = 0;
  Sizes starts{0};
  Sizes indices;
  /// Empty for ones.
  std::vector<float> weights;

  int64_t size() const { return std::ssize(starts) - 1; }
  /// Whether each position copies one other.
  bool is_selection() const;
  AxisMap transposed() const;
};

/// Applies a map along each of some axes of a dense array, two neighbouring axes in a pass. This is resizing, padding
/// from the edges, and their gradients.
class SeparableFilter {
 public:
  /// At least one axis must have a map.
  SeparableFilter(Sizes shape, std::vector<std::optional<AxisMap>> maps, const CpuContext& cpu);
  ~SeparableFilter();

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(const float* x, float* y, std::byte* scratch) const;

 private:
  class Pass;

  std::vector<Pass> passes_;
  /// The result of each pass but the last.
  std::vector<Area<>> between_;
  ScratchPlan scratch_;
};

}  // namespace kiln::kernels
