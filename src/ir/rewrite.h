#pragma once

#include <functional>
#include <optional>

#include "ir/graph.h"

namespace kiln {

/// One node of the old graph on its way into the new one.
struct Rewriting {
  Graph& graph;
  NodeId id;
  const Node& node;
  /// What the node's operands have become.
  std::span<const Value> operands;

  Value copy() const { return graph.add(node.op, operands, node.attributes); }
};

/// Returns the node's replacement, or declines and so keeps it.
using RewriteRule = std::function<std::optional<Value>(const Rewriting&)>;

/// A new graph with each node that a root needs passed through `rule`, in order. Inputs always stay.
Graph rewrite(const Graph& graph, const RewriteRule& rule);

/// Drops what no root needs.
Graph remove_dead_nodes(const Graph& graph);

}  // namespace kiln
