#pragma once

#include "export/common/quantized_layers.h"

// For a target that has few quantised operators: the rest become arithmetic whose constants stay narrow in the file.
// Its translator must write a `widening`, which is a legal `dequantize` with no scale.
namespace kiln::exporting {

Value legal_dequantize(std::span<const Value> operands, Format format);
Value widening(Value numbers, Format format);
bool is_widening(Value x);
/// Whether `x` is a legal `dequantize` of constants.
bool is_narrow_constant(Value x);
/// Float32 or float16 values as a float32 constant, which keeps their dtype in the file.
Value float_constant(Graph& graph, const Tensor& values);
/// The `dequantize` of a convolution over one axis, for the same over an image of height one.
Value as_image_weights(Value weights);

/// A pass before `lower`, in which each layer still sees its own `dequantize`. Every rounded activation becomes a
/// legal `quantize` and `dequantize` of int8. A layer is refused if its input is rounded by calibration and no 8-bit
/// kernel can take it. `rule` then sees each other node first.
Graph arrange_quantization(const Graph& graph, const RewriteRule& rule, Refusals& refusals);

/// `x` as such a pair.
Value rounded_pair(Value x, const Rounding& rounding);

/// Whether they have no zero points and one scale for each output.
inline bool is_by_channel(const NarrowWeights& weights) { return weights.groups() == 1 && weights.zero_points.empty(); }
/// The same product or convolution of `x`, with weights that have their outputs first.
Value layer_with(const Rewriting& at, Value x, Value weights);
/// One number for each of a layer's outputs, shaped to go with its result.
Value for_each_output(const Rewriting& at, const std::vector<float>& values);
/// A layer whose weights are by channel, with their scales applied to its result.
Value with_scales_after(const Rewriting& at, Value x, const NarrowWeights& weights);

/// `(numbers - zero points) * scales`, where the two may be by groups.
Value scaled_by_groups(Value numbers, std::span<const Value> parameters);

/// For `lower`: a `dequantize` that is not legal.
Value lower_dequantize(const Rewriting& at);

}  // namespace kiln::exporting
