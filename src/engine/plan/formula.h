#pragma once

#include "engine/plan/planner.h"

namespace kiln::engine {

/// Whether a fused loop can compute this node.
bool fits_formula(const Graph& graph, const Node& node, const Support& support);

/// What a loop computes the node in. Logic on truth values can be in either dtype.
std::optional<DType> formula_dtype(const Graph& graph, const Node& node);

/// Whether the node's result exists only once its loop has ended, so that nothing in the same loop can use it.
bool ends_formula(const Graph& graph, const Node& node);

struct Translation {
  Formula formula;
  /// The nodes that the formula's inputs stand for.
  std::vector<NodeId> inputs;
};

/// The formula that computes `results` from what `members`, which are in graph order, read from outside.
Translation translate(const Graph& graph, const std::vector<NodeId>& members, const std::vector<NodeId>& results);

}  // namespace kiln::engine
