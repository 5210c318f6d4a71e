#pragma once

#include <optional>

#include "core/number_format.h"
#include "ir/graph.h"

// Quantisation as it stands in a graph. A scale or zero point is one number, or has the value's rank; each of its sizes
// then divides the value's, which gives a scale for each tensor, channel or group.
namespace kiln {

/// The most terms that a sum of 8-bit products can have and still fit in 32 bits.
constexpr int64_t kMaxIntegerDepth = 65536;

inline Format format_in(const Attributes& attributes) { return format_named(attributes.text("format")); }

/// The narrowest format that a product or attention may round its operands to.
inline Format products_in(const Attributes& attributes) {
  return attributes.has("products") ? format_named(attributes.text("products")) : Format::Float32;
}
inline Attributes with_products(const Attributes& attributes, Format format) {
  const Attributes others = attributes.without("products");
  return format == Format::Float32 ? others : others.with("products", std::string(to_text(format)));
}

/// `round(x * (1 / scale)) + zero_point`, kept within the range of an integer format of whole bytes. An imported
/// one is marked `dynamic` if its parameters were found from `x` to span each row, or all of them, with 8 bits.
Value quantize(Value x, Format format, Value scale, Value zero_point);
/// `(numbers - zero_point) * scale` in float32.
Value dequantize(Value numbers, Format format, std::optional<Value> scale = {}, std::optional<Value> zero_point = {});

/// A scale or zero point in float32, repeated over its groups so that it broadcasts against `x`.
Value beside(Value x, Value parameter);

/// The arithmetic of the two, on floats: from `quantize`'s operands, and with those of `dequantize` after the first.
Value rounded(std::span<const Value> operands, Format format);
Value scaled_back(Value numbers, std::span<const Value> parameters);

/// A layer's input, times a factor for each channel along `axis`, rounded to a byte and back; and the scales of its
/// weights to go with that. Factors that are all the same become the input's scale, as other runtimes expect.
std::pair<Value, Value> rounded_to_bytes(Value x, const Tensor& factors, int axis, int64_t zero_point,
                                         const Tensor& weight_scales);

}  // namespace kiln
