#pragma once

#include "export/common/quantized_layers.h"

// Narrow weights and rounded activations in the forms that ONNX Runtime and OpenVINO have integer kernels for. Any
// other `dequantize` is written as arithmetic on its narrow numbers, which a runtime works out as it loads the file.
namespace kiln::onnx {

/// The part of the lowering rule for `quantize`, `dequantize` and the nodes that read them.
std::optional<Value> lower_quantized(const Rewriting& at);

/// A convolution, or a product of matrices, of bytes with 8-bit weights that have a scale for each output.
std::optional<exporting::QuantizedLayer> byte_layer_of(Value layer);

/// The operands of `DequantizeLinear`. They are uint8 where int8 could saturate x86's byte product without VNNI,
/// which depthwise kernels do not use.
std::array<Tensor, 3> byte_weights(const exporting::NarrowWeights& weights, bool is_depthwise);

/// Int4 weights as `MatMulNBits` takes them.
struct BlockWeights {
  int64_t block_size;
  /// [outputs, blocks, block_size / 2], each number with 8 added.
  Tensor numbers;
  /// [outputs, blocks].
  Tensor scales;
  /// Undefined for 8. Otherwise nibbles where all are whole, and else floats.
  Tensor zero_points;
};

std::optional<BlockWeights> block_weights(const exporting::NarrowWeights& weights);

}  // namespace kiln::onnx
