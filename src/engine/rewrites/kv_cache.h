#pragma once

#include "ir/graph.h"

// Rewrites that let a call touch only the part of a cache that it needs.
namespace kiln::engine {

/// Whether the operator changes part of its first operand.
constexpr bool is_update(Op op) { return op == Op::UpdateSlice || op == Op::Put || op == Op::Scatter; }

/// The first node under a chain of views.
NodeId beneath_views(const Graph& graph, NodeId id);

/// Whether the graph stores a partial change to state or to an input.
bool updates_a_cache(const Graph& graph);

/// Moves whatever can refuse the call, with all that it needs, ahead of the rest: only after the last refusal is state
/// changed in place. A check on where state is written gets that state's name as `fills`.
Graph with_checks_first(const Graph& graph);

/// Attention whose key and value heads are repeated for groups of query heads gets an axis for the group, along which
/// they are broadcast rather than copied.
Graph share_grouped_heads(const Graph& graph);

}  // namespace kiln::engine
