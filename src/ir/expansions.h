#pragma once

#include "ir/graph.h"

namespace kiln {

/// The attention probabilities of an `attention` node with these operands and attributes.
Value attention_weights(std::span<const Value> operands, const Attributes& attributes);

namespace expansions {

using Expansion = Value(std::span<const Value> operands, const Attributes& attributes);

Expansion clamp, silu, gelu, gelu_tanh, hardswish, softmax, log_softmax, layer_norm, normalize, attention;
Expansion resize;  // resize.cpp

}  // namespace expansions
}  // namespace kiln
