#pragma once

#include "ir/graph.h"

// Rewrites towards the engine's own kernels and layouts.
namespace kiln::engine {

/// Makes one node of `softmax(q k * scale + terms) v`, where a model has written it out.
Graph find_attention(const Graph& graph);

/// Group normalisation of a convolution's result becomes sums over each channel, which need no change of layout.
Graph normalize_groups_by_channel(const Graph& graph);

/// A squeeze-and-excite gate scales the weights of the 1x1 convolution after it, where they are far fewer than the
/// image's values.
Graph move_gates_into_weights(const Graph& graph);

}  // namespace kiln::engine
