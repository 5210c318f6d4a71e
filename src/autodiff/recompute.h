#pragma once

#include "ir/graph.h"

// Time for memory in a training step. See ir/recomputation.h.
namespace kiln {

/// Does what the markers among the first `forward_size` nodes ask, for the backward pass that follows them. A random
/// draw is a function of its stream, so it comes out the same.
Graph recompute(const Graph& graph, NodeId forward_size);

/// Computes a cross-entropy over a large vocabulary for some rows at a time, each lot in a deferred segment, unless
/// something else reads the logits. Rows whose label is ignored are left out, by a new size from the data.
Graph chunk_losses(const Graph& forward);

/// The nodes before which to cut a forward graph, the first among them, so that the values that cross the cuts and the
/// largest segment take least memory together. Sizes from the data count as one.
std::vector<NodeId> choose_cuts(const Graph& forward, SymbolValues symbols);

/// Recomputes all of the first `whole` segments, and what is cheap of the others. Segments that the graph has already
/// stay as they are.
Graph with_segments(const Graph& forward, std::span<const NodeId> cuts, size_t whole);

}  // namespace kiln
