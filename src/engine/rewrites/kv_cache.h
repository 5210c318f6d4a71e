#pragma once

#include "ir/graph.h"

// Rewrites that let a call touch only the part of a cache that it needs.
namespace kiln::engine {

/// Whether the graph stores a partial change to state or to an input.
bool updates_a_cache(const Graph& graph);

/// Moves whatever can refuse the call, with all that it needs, ahead of the rest: only after the last refusal is state
/// changed in place. A check on where state is written gets that state's name as `fills`.
Graph with_checks_first(const Graph& graph);

}  // namespace kiln::engine
