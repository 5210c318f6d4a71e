#pragma once

#include <optional>

#include "engine/plan/plan.h"

namespace kiln::engine {

/// [0, 1, 2, ...]
Sizes row_major(size_t rank);
/// [0, 2, 3, ..., 1]: the order that convolution and pooling work in.
Sizes channels_last(int rank);
/// [2, 3, ..., 1, 0]: the order in which kernels best read convolution weights, and write their gradients.
Sizes taps_first(int rank);
/// `order` with `axis` moved innermost.
Sizes with_innermost(Sizes order, int64_t axis);

/// Whether the two put every element at the same distance from their start.
bool same_layout(const View& a, const View& b);
bool is_dense(const View& view, const Sizes& order);
bool is_contiguous_along(const View& view, size_t axis);
/// Whether every element is one and the same.
bool is_uniform(const View& view);

View permuted(const View& view, const Sizes& order);
View broadcasted(const View& view, const Shape& shape);
View sliced(View view, int64_t axis, const Dim& start, const Dim& size, int64_t step = 1);
std::optional<View> reshaped(const View& view, const Shape& shape);

/// A reshape that strides cannot express: `source`'s elements in row-major order, under `shape`. Permuting it moves
/// groups of the source's axes, so a whole chain of reshapes and permutes costs one copy.
struct Regrouped {
  View source;
  Shape shape;
};

std::optional<Regrouped> permuted(const Regrouped& value, const Sizes& order);

}  // namespace kiln::engine
