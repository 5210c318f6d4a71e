#pragma once

#include <functional>

#include "ir/graph.h"

// Lets a pass over weights reach the layers within branches.
namespace kiln {

/// Moves the constants that a branch is given into its two sides, and folds them there. So too for branches in those.
Graph sink_constants_into_branches(const Graph& graph);

/// The sides of the graph's own branches, each once.
std::vector<Subgraph> sides_of_branches(const Graph& graph);

/// With each of those sides passed through `pass`, which must keep the types of its inputs and results.
Graph rewrite_branches(const Graph& graph, const std::function<Graph(const Graph&)>& pass);

/// Applies such a pass to the graph and to the sides of its branches, however deep they lie.
Graph throughout_branches(const Graph& graph, const std::function<Graph(const Graph&)>& pass);

}  // namespace kiln
