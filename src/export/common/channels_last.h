#pragma once

#include "export/common/lowering.h"

namespace kiln::exporting {

/// Moves each permutation past the operators that can work in any order of axes, until it meets its inverse.
/// Every convolution, pool and resize that is left becomes a `channels_last_layer`. No pass that joins permutations
/// may follow.
/// A linear layer's weights are reordered to suit only up to `max_reordered` elements, since that copies them.
Graph sink_permutations(const Graph& graph, int64_t max_reordered = 1 << 20);

/// If `x` is a layer's result in channels-last order, that layer. Its first operand is a permutation of its
/// channels-last data, so a target writes neither permutation.
std::optional<Value> channels_last_layer(Value x);
inline Value channels_last_data(Value layer) { return layer.operand(0).operand(0); }
/// Whether `x` is such a layer or the permutation before it, neither of which can be written on its own.
bool is_inside_layer(Value x);

/// Whether a permutation moves only axes of size one.
bool is_only_reshape(Value permutation);

Sizes channels_last_order(int rank);
inline Value channels_last(Value x) { return permute(x, channels_last_order(x.rank())); }
inline Value channels_first(Value x) { return permute(x, inverse_order(channels_last_order(x.rank()))); }

}  // namespace kiln::exporting
