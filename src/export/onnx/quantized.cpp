#include "export/onnx/quantized.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/elements.h"
#include "export/common/decompositions.h"
#include "export/common/patterns.h"
#include "ir/quantized.h"
#include "passes/integer_regions.h"

namespace kiln::onnx {
namespace {

using namespace exporting;

bool has_byte_weights(const NarrowWeights& weights) {
  return info(weights.format).bits == 8 && weights.groups() == 1 && weights.zero_points.empty() &&
         weights.depth() <= kMaxIntegerDepth;
}

// The kernel adds the products of two neighbours along the depth, channels last, in 16 bits.
bool may_saturate(const Tensor& numbers) {
  const int64_t inputs = numbers.shape()[1];
  const int64_t depth = numbers.size() / numbers.shape()[0];
  const int64_t taps = depth / inputs;
  const auto place = [&](int64_t k) { return k % inputs * taps + k / inputs; };
  std::vector<std::pair<int64_t, int64_t>> pairs;
  for (int64_t k = 0; k + 1 < depth; k += 2) pairs.emplace_back(place(k), place(k + 1));
  const int8_t* end = numbers.data<int8_t>() + numbers.size();
  for (const int8_t* row = numbers.data<int8_t>(); row < end; row += depth) {
    if (std::ranges::any_of(pairs, [&](auto pair) { return std::abs(row[pair.first] + row[pair.second]) > 128; }))
      return true;
  }
  return false;
}

// Two numbers from 0 to 15 to a byte, with each row filled up to a whole one.
Tensor nibbles(const std::vector<float>& numbers, int64_t rows) {
  const int64_t length = std::ssize(numbers) / rows;
  Tensor packed = Tensor::zeros(DType::UInt8, {rows, (length + 1) / 2});
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    packed.data<uint8_t>()[i / length * packed.shape()[1] + i % length / 2] |= static_cast<int>(numbers[i])
                                                                               << (i % length % 2 * 4);
  }
  return packed;
}

Value with_parameters(Value bytes, Value dequantized) {
  std::vector operands{bytes};
  for (size_t i = 1; i < dequantized.node().operands.size(); ++i)
    operands.push_back(reshape(dequantized.operand(i), {}));
  return bytes.graph().add(Op::Dequantize, operands, dequantized.attributes());
}

// Only `Gemm` takes weights with their outputs first, as an embedding does, and a bias with them.
// `DynamicQuantizeLinear` has one scale for all rows, so a few huge tokens would spoil the rest.
std::optional<Value> lower_product(const Rewriting& at) {
  const Value x = at.operands[0];
  const Value weights = at.operands[1];
  const std::optional<QuantizedLayer> layer = quantized_layer_of(at.copy());
  if (!layer || !has_byte_weights(layer->weights)) return std::nullopt;
  const Shape matrix{product(std::span(x.shape()).first(x.rank() - 1)), x.size(-1)};
  if (layer->input == QuantizedLayer::Input::Static && x.rank() > 2)
    return reshape(matmul(with_parameters(reshape(layer->bytes, matrix), x), weights), at.node.type.shape);
  if (layer->input != QuantizedLayer::Input::Dynamic) return std::nullopt;
  const Value rows = reshape(x, matrix);
  const Value step = maximum(mark_legal(Op::Max, std::vector{abs(rows)}, {{"axes", Sizes{1}}}), 1e-30) / 127.0;
  return reshape(matmul(rounded_to_uint8(rows / step, 1, 128), weights) * step, at.node.type.shape);
}

std::optional<Value> bias_before_reshape(const Rewriting& at) {
  const Value x = at.operands[0];
  if (x.op() != Op::Reshape || x.operand(0).op() != Op::MatMul || x.shape() != at.node.type.shape || x.rank() == 0 ||
      x.size(-1) != x.operand(0).size(-1) || !is_constant_view(at.operands[1]) || !byte_layer_of(x.operand(0)))
    return std::nullopt;
  const std::optional<Value> bias = as_bias(at.operands[1], x, x.rank() - 1);
  return bias ? std::optional(reshape(x.operand(0) + *bias, x.shape())) : std::nullopt;
}

// From the very tensors that a tied head multiplies by.
Value rows_of_blocks(const BlockWeights& table, Value indices, const Shape& shape) {
  const auto rows_of = [&](const Tensor& tensor) { return take(constant(indices.graph(), tensor), indices, 0); };
  const Value pairs = unsqueeze(cast(rows_of(table.numbers), DType::Float32), -1);
  const Value high = unary(Op::Floor, pairs / 16.0);
  const Value scales = unsqueeze(unsqueeze(rows_of(table.scales), -1), -1);
  return reshape((concat({pairs - high * 16.0, high}, -1) - 8.0) * scales, shape);
}

// An embedding widens only the rows that it takes.
std::optional<Value> lower_lookup(const Rewriting& at) {
  const Value table = at.operands[0];
  const Value indices = at.operands[1];
  if (table.op() != Op::Dequantize || table.rank() < 2 || at.node.attributes.integer("axis") != 0) return std::nullopt;
  const std::optional<NarrowWeights> weights = narrow_weights_of(table);
  const std::optional<BlockWeights> blocks = weights ? block_weights(*weights) : std::nullopt;
  if (blocks && !blocks->zero_points.defined()) return rows_of_blocks(*blocks, indices, at.node.type.shape);
  std::vector<Value> operands;
  for (const Value operand : operands_of(table)) {
    const bool is_by_row = operand.rank() > 0 && operand.size(0) == table.size(0);
    if (!is_by_row && operand.rank() > 0 && operand.size(0) != 1) return std::nullopt;
    operands.push_back(is_by_row ? take(operand, indices, 0) : operand);
  }
  return at.graph.add(Op::Dequantize, operands, table.attributes());
}

std::optional<Value> lower_dequantize(const Rewriting& at) {
  if (is_constant_view(at.operands[0])) return std::nullopt;
  const std::optional<Rounding> rounding = rounding_of(at.copy());
  if (!rounding) return decompose(at);
  // On x86 the integer kernels are for uint8.
  const Value bytes = at.operands[0];
  if (rounding->format != Format::Int8 || bytes.op() != Op::Quantize || rounding_of(bytes) != rounding)
    return std::nullopt;
  return rounded_to_uint8(bytes.operand(0), rounding->scale, rounding->unsigned_zero_point());
}

}  // namespace

std::optional<Value> lower_quantized(const Rewriting& at) {
  switch (at.node.op) {
    case Op::Quantize: return decompose_if(!rounding_of(at.copy()), at);
    case Op::Dequantize: return lower_dequantize(at);
    case Op::Take: return lower_lookup(at);
    case Op::MatMul: return lower_product(at);
    case Op::Add: return bias_before_reshape(at);
    default: return std::nullopt;
  }
}

std::optional<QuantizedLayer> byte_layer_of(Value layer) {
  std::optional<QuantizedLayer> found = quantized_layer_of(layer);
  const bool fits = found && found->input == QuantizedLayer::Input::Static && has_byte_weights(found->weights) &&
                    (layer.op() == Op::Conv || layer.rank() == 2);
  return fits ? found : std::nullopt;
}

std::array<Tensor, 3> byte_weights(const NarrowWeights& weights, bool is_depthwise) {
  const Tensor numbers = weights.signed_numbers();
  const Tensor scales = tensor_of(DType::Float32, {weights.outputs()}, weights.scales);
  if (is_depthwise || !may_saturate(numbers)) return {numbers, scales, Tensor::zeros(DType::Int8, scales.shape())};
  Tensor shifted = Tensor::empty(DType::UInt8, numbers.shape());
  std::transform(numbers.data<uint8_t>(), numbers.data<uint8_t>() + numbers.size(), shifted.data<uint8_t>(),
                 [](uint8_t byte) { return byte ^ 0x80; });
  return {shifted, scales, tensor_of(DType::UInt8, scales.shape(), std::vector<float>(scales.size(), 128))};
}

std::optional<BlockWeights> block_weights(const NarrowWeights& weights) {
  constexpr int64_t kLeastBlock = 16;
  constexpr int64_t kMostBlock = 128;
  const int64_t size = std::gcd(weights.group_size, kMostBlock);
  if (weights.format != Format::Int4 || weights.shape.size() != 2 || size < kLeastBlock) return std::nullopt;
  const Sizes each{weights.outputs(), weights.depth() / size};
  const auto by_block = [&](const std::vector<float>& by_group, float shift) {
    std::vector<float> values(element_count(each));
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = by_group[i * size / weights.group_size] + shift;
    return values;
  };
  BlockWeights blocks{size, Tensor::empty(DType::UInt8, {each[0], each[1], size / 2}),
                      tensor_of(DType::Float32, each, by_block(weights.scales, 0))};
  Tensor packed = weights.stored;
  if (weights.is_transposed) {
    const std::vector<float> numbers = elements_of<float>(weights.signed_numbers());
    packed = Tensor::empty(DType::UInt8, blocks.numbers.shape());
    encode(Format::Int4, numbers.data(), std::ssize(numbers), packed.bytes(), 0);
  }
  std::transform(packed.data<uint8_t>(), packed.data<uint8_t>() + packed.size(), blocks.numbers.data<uint8_t>(),
                 [](uint8_t pair) { return pair ^ 0x88; });
  if (weights.zero_points.empty()) return blocks;
  const std::vector<float> zeros = by_block(weights.zero_points, 8);
  const bool are_whole =
      std::ranges::all_of(zeros, [](float zero) { return zero == std::clamp(std::floor(zero), 0.0F, 15.0F); });
  blocks.zero_points = are_whole ? nibbles(zeros, each[0]) : tensor_of(DType::Float32, each, zeros);
  return blocks;
}

}  // namespace kiln::onnx
