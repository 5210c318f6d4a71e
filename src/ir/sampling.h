#pragma once

#include <array>

#include "ir/expansions.h"
#include "ir/shape_rules.h"

// Operators that read an array at many places at once: between its pixels, through windows, and by a sparse matrix.
namespace kiln {

/// A tap's weight as a cubic in the fractional part of a coordinate, lowest power first.
using Cubic = std::array<double, 4>;

/// The taps of a `sample` node along one coordinate. One is the nearest pixel, and more lie evenly around the point.
std::vector<Cubic> tap_weights(const Attributes& attributes, size_t coordinate);

/// A coordinate moved into an image, as the padding "zeros", "border" or "reflection" does.
Value padded_coordinate(Value at, Value size, const std::string& padding, bool aligns_corners);

/// The image's size along each of a point's coordinates, of which the first runs along the last axis.
Value sizes_by_coordinate(Graph& graph, DType dtype, const Shape& spatial);

/// The attributes of `unfold` and `fold`, for `count` windows along each of the last axes.
Attributes window_attributes(const Shape& kernel, const Shape& count, const Shape& stride, const Shape& dilation);

/// The operands of `sparse_matmul`.
struct SparseProduct {
  Value x;
  Value sources;
  std::optional<Value> targets;
  std::optional<Value> weights;

  static SparseProduct of(std::span<const Value> operands);
  Value add_node(const Dim& rows, bool largest = false) const;
  /// The rows of `table` at `indices`, with zeros for the negative ones.
  static Value rows_at(Value table, Value indices);
};

namespace rules {
Rule sample, sample_grad, unfold, fold, sparse_matmul;
}

namespace expansions {
Expansion sample, sample_grad, unfold, fold, sparse_matmul;
}

}  // namespace kiln
