#pragma once

#include "core/number_format.h"
#include "ir/module.h"

// Models that were quantised before they came to Kiln.
namespace kiln {

/// Gives such a module, once frozen, the form that Kiln's own quantiser does, and keeps its answer. Weights that were
/// rounded as the model ran become integer constants, those of 4 bits are packed, and a layer's scales go into its
/// `dequantize` nodes. Any other module stays as it is.
void settle_quantization(Module& module);

/// Moves the factors and terms for each channel that follow a layer with integer weights into its scales and bias.
Graph absorb_scales(const Graph& graph);

bool is_integer_dequantize(const Node& node);
/// The `dequantize` of a layer's integer weights.
std::optional<Value> integer_weights_of(Value layer);

/// The narrowest integer format that any weights have.
std::optional<Format> integer_format_of(const Module& module);

/// For runtimes that find a layer's input scales in their own way: a `dynamic` rounding before a layer with integer
/// weights becomes that layer's leave to round its input to 8 bits.
Graph leave_dynamic_rounding_to_layers(const Graph& graph);

}  // namespace kiln
