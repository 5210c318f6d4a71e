#pragma once

#include <optional>

#include "ir/shape.h"

namespace kiln {

/// Strides that store `shape` densely with its axes in `order`, outermost first.
Shape dense_strides(const Shape& shape, const Sizes& order);

/// Strides that show the same memory as `new_shape`, if any can be proved to.
std::optional<Shape> reshaped_strides(const Shape& shape, const Shape& strides, const Shape& new_shape);

}  // namespace kiln
