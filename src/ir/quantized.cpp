// Layers whose weights are narrow numbers, and whose input may be rounded to 8 bits.
#include "ir/quantized.h"

#include <array>

#include "ir/builder.h"
#include "ir/expansions.h"
#include "ir/shape_rules.h"

namespace kiln {
namespace {

Type checked(const Signature& node, rules::Rule plain, bool is_conv) {
  const DType narrow = node[1].dtype;
  rules::expect(node[0].dtype == DType::Float32 && (narrow == DType::Int8 || narrow == DType::BFloat16),
                "it takes a float32 input and int8 or bfloat16 weights");
  rules::expect(is_static(node[1].shape) && (is_conv || node[1].rank() == 2), "the weights are not one fixed matrix");
  const Type weights{DType::Float32, node[1].shape};
  Type result = plain({std::array{&node[0], &weights}, node.attributes});
  const auto expect_channels = [&](size_t operand, const Shape& of) {
    rules::expect(node[operand].dtype == DType::Float32, "its scales are not float32");
    rules::expect_shape(node[operand].shape, {is_conv ? of[1] : of.back()});
  };
  if (node.operands.size() > 2) expect_channels(2, result.shape);
  if (node.operands.size() < 4) return result;
  expect_channels(3, node[0].shape);
  const int64_t least = node.attributes.integer("least");
  const int64_t depth = (is_conv ? product(std::span(weights.shape).subspan(1)) : weights.shape[0]).constant();
  rules::expect(narrow == DType::Int8 && least >= -255 && least <= 0, "its integers do not fit in 8 bits");
  rules::expect(depth >= 1 && depth <= kMaxIntegerDepth, "its sums have {} terms", depth);
  return result;
}

Value expanded(Op plain, std::span<const Value> operands, const Attributes& attributes) {
  Value x = operands[0];
  const auto by_channel = [&](Value row, Value beside) {
    return plain == Op::Conv ? spread(row, 1, beside.rank()) : row;
  };
  if (operands.size() == 4) {
    const auto least = static_cast<double>(attributes.integer("least"));
    x = unary(Op::Round, clamp(x * by_channel(operands[3], x), least, least + 255));
  }
  const Value y = x.graph().add(plain, {x, cast(operands[1], DType::Float32)}, attributes.without("least"));
  return operands.size() > 2 ? y * by_channel(operands[2], y) : y;
}

}  // namespace

Type rules::quantized_matmul(const Signature& node) { return checked(node, rules::matmul, false); }
Type rules::quantized_conv(const Signature& node) { return checked(node, rules::conv, true); }

Value expansions::quantized_matmul(std::span<const Value> operands, const Attributes& attributes) {
  return expanded(Op::MatMul, operands, attributes);
}

Value expansions::quantized_conv(std::span<const Value> operands, const Attributes& attributes) {
  return expanded(Op::Conv, operands, attributes);
}

}  // namespace kiln
