#pragma once

#include "ir/control.h"
#include "ir/expansions.h"
#include "ir/shape_rules.h"

// Makes nodes that hold subgraphs: branches, and values whose backward pass the model states itself.
namespace kiln {

/// Part of a graph, as a graph of its own.
struct Cone {
  Graph graph;
  /// The node of the whole that each input stands for.
  std::vector<NodeId> sources;
};

/// The nodes that `roots` need, as far back as `is_inside` holds. The outputs are the roots.
Cone cone_of(const Graph& graph, std::span<const NodeId> roots, const std::function<bool(NodeId)>& is_inside);

/// A size on which the branches differ is a new symbol, which the node finds when it runs.
std::vector<Value> add_cond(Value truth, std::vector<Value> operands, const Subgraph& when_true,
                            const Subgraph& when_false);

/// `value`, with a backward pass that gives each of `inputs` its entry of `gradients`. Those were computed from
/// `incoming`, a node that serves only to stand for the value's own gradient.
Value with_custom_gradient(Value value, Value incoming, std::vector<Value> inputs, std::span<const Value> gradients);

namespace rules {
Rule custom_gradient;
}
namespace expansions {
Expansion custom_gradient;
}

}  // namespace kiln
