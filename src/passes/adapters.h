#pragma once

#include "ir/module.h"

// Low-rank adapters (LoRA): `x W + (x A) B s`, whichever library or hand wrote them.
namespace kiln {

/// Multiplies by `s` between the two small products, so that the second can add to its layer as it goes, and the
/// backward pass scales no wide gradient. It keeps gradient markers.
Graph scale_inside_adapters(const Graph& graph);

/// Whether a layer of the graph has an adapter beside it.
bool has_adapters(const Graph& graph);

/// Adds each constant adapter into its layer's weights, where those are constant floats. Integers would round it away.
void merge_adapters(Module& module);

}  // namespace kiln
