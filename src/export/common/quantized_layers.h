#pragma once

#include "core/number_format.h"
#include "export/common/lowering.h"

// Quantisation as a target meets it: Kiln's own, after `round_results` (passes/integer_regions.h), or an imported
// model's. Shared lowering and constant folding leave `quantize`, `dequantize` and the narrow constants behind them
// alone, so a target's rule need only decline the ones that it can write. `decompose` makes float arithmetic of any
// other. `sink_permutations` moves permutations past a rounding as it does past any pointwise operator.
//
//   static    x [* factors] -> quantize -> dequantize -> layer [+ bias] [-> clamp] [-> quantize -> dequantize]
//   dynamic   x -> layer, whose `products` lets it round x to 8 bits as it runs
//   float     x -> layer
//
// In each, the weights are `dequantize(constant, scales, zero points)`, transposed for a product. An embedding is a
// `take` from the same, which a tied head shares. SmoothQuant's factors are an ordinary product with a constant.
namespace kiln::exporting {

/// How an activation is held in bytes.
struct Rounding {
  /// Int8 or UInt8.
  Format format;
  float scale;
  int64_t zero_point;

  bool operator==(const Rounding&) const = default;
  /// The zero point that gives the same values from int8, and from uint8.
  int64_t signed_zero_point() const { return zero_point - info(format).min - 128; }
  int64_t unsigned_zero_point() const { return zero_point - info(format).min; }
};

/// Of a `quantize` or `dequantize` of 8 bits with one constant, positive scale and one constant zero point.
std::optional<Rounding> rounding_of(Value x);

/// Constant weights behind `dequantize`.
struct NarrowWeights {
  Format format;
  /// As the graph holds them. Layers that share weights share this tensor.
  Tensor stored;
  /// Whether that is [inputs, outputs]. All that follows has the outputs first either way.
  bool is_transposed;
  Sizes shape;
  /// How many weights along the depth share a scale: `depth()` for a scale by channel or tensor.
  int64_t group_size;
  /// [outputs, groups]; ones if the graph has none. Kiln's own int4 scales are exact in bfloat16, and may be negative.
  /// A scale may be zero.
  std::vector<float> scales;
  /// Likewise, for `signed_numbers`. Empty if all are zero.
  std::vector<float> zero_points;

  int64_t outputs() const { return shape[0]; }
  int64_t depth() const { return element_count(shape) / outputs(); }
  int64_t groups() const { return depth() / group_size; }
  bool is_integer() const { return info(format).is_integer(); }
  /// Integers of up to 8 bits, as int8 of `shape`. Those of uint8 have 128 taken off.
  Tensor signed_numbers() const;
};

/// For a `dequantize` of constants whose scales are by tensor, by output channel, or by group along a matrix's depth.
std::optional<NarrowWeights> narrow_weights_of(Value dequantized, bool is_transposed = false);

/// A product or convolution with narrow weights.
struct QuantizedLayer {
  enum class Input : uint8_t { Float, Dynamic, Static };

  NarrowWeights weights;
  Input input;
  /// If it is static: the bytes that it reads, and their rounding. Where a convolution's data is permuted after
  /// `sink_permutations`, these are the channels-last bytes.
  Value bytes;
  Rounding rounding{};
};

std::optional<QuantizedLayer> quantized_layer_of(Value layer);

/// A bias in steps of the input's scale times each output's, as int32. Null if one does not fit.
std::optional<Tensor> integer_bias(const Tensor& bias, const QuantizedLayer& layer);

}  // namespace kiln::exporting
