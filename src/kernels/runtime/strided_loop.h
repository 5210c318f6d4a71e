#pragma once

#include <array>

#include <numeric>
#include <vector>
#include "core/integers.h"
#include "core/strides.h"

namespace kiln::kernels {

/// Its axes in their own order, to be sorted for `reordered`.
inline std::vector<size_t> axes_of(const LoopNest& nest) {
  std::vector<size_t> axes(nest.sizes.size());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

inline LoopNest reordered(const LoopNest& nest, const std::vector<size_t>& order) {
  LoopNest result = nest;
  for (size_t i = 0; i < order.size(); ++i) {
    result.sizes[i] = nest.sizes[order[i]];
    for (size_t array = 0; array < nest.strides.size(); ++array)
      result.strides[array][i] = nest.strides[array][order[i]];
  }
  return result;
}

/// Calls `body(offsets, count)` for each stretch of the innermost loop within `range`, which counts the nest's
/// positions in row-major order. `offsets` has the start of the stretch in each array. The nest needs an axis.
template <size_t kArrays, class Body>
void for_each_run(const LoopNest& nest, Range range, const Body& body) {
  if (range.size() <= 0) return;
  const size_t last = nest.sizes.size() - 1;
  std::array<int64_t, kMaxRank> position{};
  std::array<int64_t, kArrays> offsets{};
  const auto move = [&](size_t axis, int64_t steps) {
    position[axis] += steps;
    for (size_t array = 0; array < kArrays; ++array) offsets[array] += steps * nest.strides[array][axis];
  };
  int64_t rest = range.begin;
  for (size_t axis = last + 1; rest > 0 && axis-- > 0; rest /= nest.sizes[axis]) move(axis, rest % nest.sizes[axis]);
  for (int64_t left = range.size();;) {
    const int64_t count = std::min(left, nest.sizes[last] - position[last]);
    body(offsets, count);
    left -= count;
    if (left == 0) return;
    size_t axis = last;
    do {
      move(axis, -position[axis]);
      move(--axis, 1);
    } while (position[axis] == nest.sizes[axis]);
  }
}

}  // namespace kiln::kernels
