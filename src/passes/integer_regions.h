#pragma once

#include "ir/module.h"

// Kiln's quantiser rounds only a layer's input, since its kernels give floats. Other runtimes' int8 kernels give bytes,
// and need a range for each result too. Calibration leaves those ranges in the graph, as attributes that the engine
// ignores and that files keep. `round_results` turns them into the form that PT2E gives: each integer operator is its
// float one, between `dequantize` and `quantize`.
namespace kiln {

/// [least, most] of a node's result, and of the input of a convolution that may round it.
inline const std::string kRange = "range";
inline const std::string kInputRange = "input_range";

/// A `quantize` and the `dequantize` that undoes it.
Value rounded_to_uint8(Value x, float scale, int64_t zero_point);

/// The nodes whose ranges `round_results` may need.
std::vector<bool> needs_range(const Graph& graph);
bool has_ranges(const Module& module);

/// Which of a runtime's layers give bytes when they take bytes.
struct IntegerResults {
  bool convolutions = false;
  bool products = false;
};

/// Spends the ranges, so a graph without any stays as it is. Every rounding is uint8, with one constant scale.
/// - A layer rounds its result after its bias and its clamp. The bias is then whole int32 steps of the input's scale
///   times the weights', and those scales are positive.
/// - Depthwise and shallow convolutions, which the engine keeps in float32, get int8 weights too.
/// - Sums and products of two rounded values (with a clamp), averages over an image and sigmoids round their results.
///   A sigmoid's scale is 1/256, and a SiLU is a sigmoid and a product.
/// - Max pools, concatenations, lone clamps, and views on the way to any of these, share their operands' rounding.
/// - A convolution that reads a rounded value has its smoothing factors put back into its weights. Any other layer
///   keeps them as a float32 product before its `quantize`.
Graph round_results(const Graph& graph, IntegerResults results);

/// With no `nudge`, the graph's exact arithmetic: no layer may round as it runs. With one, a twin that errs as a right
/// runtime may. Each rounding's threshold moves by that share of a step, and each layer that may round its input does:
/// by row or image or, with `rounds_groups`, in the groups of its weights' format.
Graph nudge_roundings(const Graph& graph, double nudge, bool rounds_groups);

}  // namespace kiln
