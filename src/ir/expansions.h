#pragma once

#include "ir/graph.h"

namespace kiln {

/// The masked scores, before the softmax.
Value attention_scores(std::span<const Value> operands, const Attributes& attributes);
/// The attention probabilities of an `attention` node with these operands and attributes.
Value attention_weights(std::span<const Value> operands, const Attributes& attributes);

/// The gradient of the scores before the softmax. The operands are those of `attention_grad`.
Value attention_score_gradient(std::span<const Value> operands, const Attributes& attributes);

/// Whether PyTorch's nearest resize goes by the ratio of the sizes on `axis` despite a scale. Its kernel for small
/// images does, where the size stays or doubles.
Dim nearest_ignores_scale(const Shape& input, const Shape& size, int axis);

/// Keys's cubic kernel at a distance `t` up to one, and from one to two.
Value cubic_near(Value t, double sharpness);
Value cubic_far(Value t, double sharpness);

namespace expansions {

using Expansion = Value(std::span<const Value> operands, const Attributes& attributes);

Expansion cum_arg_max, cum_arg_min, log_cum_sum_exp, search_sorted, true_positions;  // selection.cpp
Expansion log2, log10, sign_bit;
Expansion clamp, silu, gelu, gelu_tanh, hardswish, softmax, log_softmax, layer_norm, normalize, attention;
Expansion rms_norm, silu_grad, gelu_grad, layer_norm_grad, attention_grad, attention_log_sum, scatter_reduce;
Expansion recurrence, recurrence_grad;  // recurrence.cpp
Expansion resize;                       // resize.cpp
Expansion cond;                         // control.cpp
Expansion quantize, dequantize;         // quantized.cpp

}  // namespace expansions
}  // namespace kiln
