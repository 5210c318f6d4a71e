#pragma once

#include <optional>

#include "ir/graph.h"

namespace kiln {

/// The constant weights of a product, convolution or lookup, seen as [outputs, inputs, taps].
struct LayerWeights {
  /// Names them, whichever layers and methods read them.
  using Key = std::tuple<const std::byte*, const std::byte*, Sizes, bool>;

  /// In any float format.
  Tensor stored;
  /// One for all outputs or one for each, if it is defined.
  Tensor scales;
  /// Whether they are stored as [inputs, outputs].
  bool is_transposed = false;
  int64_t groups = 1;
  /// Whether an axis of experts comes first. The outputs are then counted across them.
  bool is_stack = false;

  Key key() const {
    return {stored.bytes(), scales.defined() ? scales.bytes() : nullptr, stored.shape(), is_transposed};
  }
  /// With the outputs first.
  Sizes shape() const {
    Sizes sizes = stored.shape();
    if (is_transposed) std::swap(*(sizes.end() - 2), sizes.back());
    return sizes;
  }
  int64_t outputs() const { return is_stack ? stored.size() / inputs() : stored.shape()[is_transposed ? 1 : 0]; }
  int64_t inputs() const { return stored.shape()[(is_stack ? 1 : 0) + (is_transposed ? 0 : 1)]; }
  int64_t depth() const { return stored.size() / outputs(); }
  int64_t taps() const { return depth() / inputs(); }
  int64_t first_channel(int64_t output) const { return output / (outputs() / groups) * inputs(); }

  /// The `depth()` weights of one output.
  void read(int64_t output, float* to) const;
};

/// For weights of this shape, with their outputs first.
bool gains_from_narrow_weights(const Sizes& shape, int64_t groups);

/// The `take` that picks each row's matrix, perhaps transposed, from a stack, if the node is such a product.
const Node* expert_choice(const Graph& graph, const Node& node);

/// Null unless they would gain from a narrower format.
std::optional<LayerWeights> layer_weights_of(const Graph& graph, const Node& node);

}  // namespace kiln
