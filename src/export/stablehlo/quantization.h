#pragma once

#include "export/common/dequantization.h"

// IREE has no quantised operators. Its fast code takes narrow operands that are widened straight into a product, so
// every scale and zero point goes after the layer.
namespace kiln::stablehlo {

/// The rule for `arrange_quantization`.
std::optional<Value> arrange_layer(const Rewriting& at);

/// If `x` is a widening of whole elements, or one that has only been moved about: the same before it is widened.
std::optional<Value> before_widening(Value x);

}  // namespace kiln::stablehlo
