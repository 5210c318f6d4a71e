#pragma once

#include "export/common/lowering.h"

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

// XNNPACK's layers need constant weights and have no gradients. These forms need only its slices, sums and matrix
// products. They are for two spatial axes of fixed sizes. (taps.cpp)

/// A convolution or either of its gradients, if it is dense or depthwise.
std::optional<Value> convolution_by_taps(const Rewriting& at);
/// For a fixed window whose every average has the same divisor.
Value average_gradient_by_taps(const Rewriting& at);
/// For a fixed window and a finite gradient.
Value maximum_gradient_by_taps(const Rewriting& at);

/// 1 where `x` is above zero and 0 elsewhere, without a comparison, which XNNPACK lacks.
inline Value above_zero(Value x) { return clamp(x * 0x1p126, 0, 1); }

}  // namespace kiln::executorch
