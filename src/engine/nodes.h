#pragma once

#include "ir/graph.h"

// What the rewrites and the planner both ask of a node.
namespace kiln::engine {

/// Whether the operator changes part of its first operand.
constexpr bool is_update(Op op) { return op == Op::UpdateSlice || op == Op::Put || op == Op::Scatter; }

/// The first node under a chain of views.
inline NodeId beneath_views(const Graph& graph, NodeId id) {
  while (info(graph[id].op).kind == OpKind::View) id = graph[id].operands[0];
  return id;
}

/// Whether the data can make this node refuse the call.
inline bool can_refuse(const Node& node) {
  return node.op == Op::CheckIndex || ((node.op == Op::Div || node.op == Op::Rem) && !is_floating(node.type.dtype));
}

}  // namespace kiln::engine
