#pragma once

#include "export/common/dequantization.h"
#include "export/common/quantized_layers.h"

namespace kiln::executorch {

struct Lowering {
  bool delegates;
  /// Whether the graph has a backward pass.
  bool trains;
};

/// Leaves only operators that XNNPACK or a portable kernel has.
RewriteRule lowering_rule(Lowering lowering);
Graph lower_method(Graph graph, Lowering lowering, Refusals& refusals);

/// Whether XNNPACK can hold such a tensor, on every call.
bool fits_xnnpack(const Graph& graph, const Type& type);

/// What a transposed convolution gives beyond its last window, on one of two spatial axes.
Dim deconvolution_extra(std::span<const Value> operands, const Attributes& attributes, int axis);

// After this, a `quantize` or `dequantize` that is marked legal is one of these. (legal_quantization.cpp)
//   - A rounding to int8 and back, with one constant scale.
//   - A layer's weights, outputs first: float16, or symmetric integers with positive scales.
//   - The table of a `take`, with a scale for each row or group.
Graph with_legal_quantization(const Graph& graph, bool delegates, Refusals& refusals);

/// The rounding that `x` is the result of, or a view of.
std::optional<exporting::Rounding> held_in_bytes(Value x);
/// Legal int8 weights that are all this positive value.
Value uniform_bytes(Graph& graph, const Sizes& shape, double value);

// XNNPACK's layers need constant weights and have no gradients. These forms need only its slices, sums and matrix
// products. They are for two spatial axes of fixed sizes. (taps.cpp)

/// Whether a pool's gradient can take such a form.
bool has_taps(const Rewriting& at);
/// A convolution or either of its gradients, if it is dense or depthwise.
std::optional<Value> convolution_by_taps(const Rewriting& at);
/// For a fixed window whose every average has the same divisor.
Value average_gradient_by_taps(const Rewriting& at);
/// For a fixed window and a finite gradient.
Value maximum_gradient_by_taps(const Rewriting& at);

/// 1 where `x` is above zero and 0 elsewhere, without a comparison, which XNNPACK lacks.
inline Value above_zero(Value x) { return clamp(x * 0x1p126, 0, 1); }

/// The gradients of ReLU and max-pooling choose by comparing, which would split the delegate at every layer.
/// Multiplying by 0 or 1 is the same for a gradient that is finite. (gradient_masks.cpp)
Graph choose_by_multiplying(Graph& graph);

}  // namespace kiln::executorch
