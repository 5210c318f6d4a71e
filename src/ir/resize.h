#pragma once

#include <optional>

#include "ir/expansions.h"
#include "ir/shape_rules.h"

// Resizing and padding from the edges. Both filter one axis at a time, by tables that only the sizes decide.
namespace kiln {

/// What each result position reads along one axis. The parts are [positions] for one tap, or [positions, taps].
struct Filter {
  Value positions;
  std::optional<Value> weights;
  /// The taps that count, unless all do.
  std::optional<Value> inside;
};

Value filtered(Value x, int axis, const Filter& filter);

/// The filters whose results add up to one axis of a resize, an edge pad or the gradient of either; none if it leaves
/// that axis alone. `input` is the forward operator's.
std::vector<Filter> filters_of(Graph& graph, Op op, const Type& input, int axis, const Attributes& attributes);

/// One axis of a linear or cubic resize whose taps are in one table.
struct AxisResize {
  Dim extent;
  Dim size;
  bool aligned;
  bool cubic;
  /// Source pixels for each result pixel.
  Value scale;

  /// A `factor` of 0 stands for the ratio of the sizes.
  AxisResize(Graph& graph, DType precision, const Dim& extent, const Dim& size, double factor, bool aligned,
             bool cubic);

  Value counting(const Dim& count) const;
  int64_t radius() const { return cubic ? 2 : 1; }
  Value weight_at(Value distance, double sharpness) const;
  /// When shrinking, it widens to cover every source pixel.
  Filter antialiasing_filter() const;
};

namespace rules {
Rule resize_grad, edge_pad, edge_pad_grad;
}

namespace expansions {
Expansion resize_grad, edge_pad, edge_pad_grad;
}

}  // namespace kiln
