#pragma once

#include <functional>

#include "ir/graph.h"

// Rewrites towards the engine's own kernels and layouts.
namespace kiln::engine {

/// All that the engine does to a graph before planning. Composites that `keeps_whole` declines are expanded.
Graph prepare(const Graph& graph, const std::function<bool(const Node&)>& keeps_whole);

/// Makes one node of `softmax(q k * scale + terms) v`, where a model has written it out.
Graph find_attention(const Graph& graph);

/// Attention whose key and value heads are repeated for groups of query heads gets an axis for the group, along which
/// they are broadcast rather than copied.
Graph share_grouped_heads(const Graph& graph);

/// Rows that are looked up, perhaps weighted, and added up or maximised by index become one sparse product, which never
/// stores them.
Graph find_sparse_products(const Graph& graph);

/// Makes one node of an RMSNorm that a model has written out.
Graph find_rms_norms(const Graph& graph);

/// A rotary embedding, `x * cos + concat(-second half, first half) * sin`, becomes one loop that writes both halves.
Graph fuse_rotary_embeddings(const Graph& graph);

/// Group normalisation of a convolution's result, or of large groups, becomes sums over each channel. They need no
/// change of layout, and fuse with what follows.
Graph normalize_groups_by_channel(const Graph& graph);

/// Scans, sorts, searches and pooling of truth values and narrow integers work in float32 or int64.
Graph widen_narrow_integers(const Graph& graph);

/// A squeeze-and-excite gate scales the weights of the 1x1 convolution after it, where they are far fewer than the
/// image's values.
Graph move_gates_into_weights(const Graph& graph);

/// A layer with a few outputs for each input channel becomes a depthwise one over repeated channels.
Graph split_depth_multipliers(const Graph& graph);

/// Products in float64 and integers take the few forms that their kernel has: 64 bits, and for convolutions no padding
/// and no transposition.
Graph legalize_wide_products(const Graph& graph);

/// Leaves `quantize` and `dequantize` only where a layer's kernel does their work, and expands the others. A layer's
/// weights are then `dequantize` of constants, perhaps transposed: with no scale, with one for each output channel, or
/// with scales and perhaps zero points of a float format for groups along the depth. Its input may be `dequantize` at a
/// scale of one, of `quantize` to uint8 with one zero point and, in place of its scale, a factor for each channel. A
/// product's weights, and attention's keys and values, may also be `dequantize` of any 16-bit floats, with no scale.
/// A `take` from a stack of such constant weights, for a product of one row each, is marked `experts`.
Graph match_quantized_layers(const Graph& graph);

}  // namespace kiln::engine
