#include "ir/quantized.h"

#include <cmath>

#include "core/elements.h"
#include "ir/builder.h"
#include "ir/expansions.h"
#include "ir/shape_rules.h"

namespace kiln {
namespace {

void expect_parameters(const Signature& node, const Shape& shape) {
  if (node.operands.size() > 1)
    rules::expect(node[1].dtype == DType::Float32 || node[1].dtype == DType::BFloat16, "its scale is {}",
                  node[1].dtype);
  for (const Type* parameter : node.operands.subspan(1)) {
    const Shape& own = parameter->shape;
    rules::expect(own.empty() || own.size() == shape.size(), "a scale or zero point has another rank");
    for (size_t axis = 0; axis < own.size(); ++axis) {
      const bool are_groups = own[axis].is_constant() && shape[axis].is_constant() && own[axis] != 0 &&
                              shape[axis] != 0 && shape[axis].constant() % own[axis].constant() == 0;
      rules::expect(own[axis] == 1 || own[axis] == shape[axis] || are_groups, "{} does not divide {}", own, shape);
    }
  }
}

Value as_floats(Value stored, const FormatInfo& format) {
  Value rest = cast(stored, DType::Float32);
  if (format.per_element() == 1) return rest;
  const double base = 1 << format.bits;
  std::vector<Value> digits;
  for (int i = 0; i < format.per_element(); ++i) {
    const Value higher = unary(Op::Floor, rest / base);
    const Value digit = rest - higher * base;
    digits.push_back(unsqueeze(where(digit > static_cast<double>(format.max), digit - base, digit), -1));
    rest = higher;
  }
  Shape shape = stored.shape();
  shape.back() = shape.back() * format.per_element();
  return reshape(concat(digits, -1), shape);
}

Attributes naming(Format format) { return {{"format", std::string(to_text(format))}}; }

}  // namespace

Value quantize(Value x, Format format, Value scale, Value zero_point) {
  return x.graph().add(Op::Quantize, {x, scale, zero_point}, naming(format));
}

Value dequantize(Value numbers, Format format, std::optional<Value> scale, std::optional<Value> zero_point) {
  std::vector operands{numbers};
  if (scale) operands.push_back(*scale);
  if (scale && zero_point) operands.push_back(*zero_point);
  return numbers.graph().add(Op::Dequantize, operands, naming(format));
}

Value beside(Value x, Value parameter) {
  parameter = cast(parameter, DType::Float32);
  for (int axis = 0; axis < parameter.rank(); ++axis) {
    if (parameter.size(axis) == 1 || parameter.size(axis) == x.size(axis)) continue;
    Shape repeated = parameter.shape();
    repeated.insert(repeated.begin() + axis + 1, x.size(axis).constant() / parameter.size(axis).constant());
    Shape joined = parameter.shape();
    joined[axis] = x.size(axis);
    parameter = reshape(broadcast(unsqueeze(parameter, axis + 1), repeated), joined);
  }
  return parameter;
}

Value rounded(std::span<const Value> operands, Format format) {
  const Value x = operands[0];
  const Value shifted = unary(Op::Round, x * (1.0 / beside(x, operands[1]))) + beside(x, operands[2]);
  return minimum(maximum(shifted, static_cast<double>(info(format).min)), static_cast<double>(info(format).max));
}

Value scaled_back(Value numbers, std::span<const Value> parameters) {
  if (parameters.size() > 1) numbers = numbers - beside(numbers, parameters[1]);
  return parameters.empty() ? numbers : numbers * beside(numbers, parameters[0]);
}

std::pair<Value, Value> rounded_to_bytes(Value x, const Tensor& factors, int axis, int64_t zero_point,
                                         const Tensor& weight_scales) {
  Graph& graph = x.graph();
  float step = 1;
  if (is_uniform(factors) && std::isnormal(factors.data<float>()[0])) {
    step = 1 / factors.data<float>()[0];
  } else {
    Sizes shape(x.rank(), 1);
    shape[axis] = factors.size();
    x = x * constant(graph, factors.reshaped(shape));
  }
  const Value scale = scalar(graph, DType::Float32, step);
  const Value zero = scalar(graph, DType::UInt8, static_cast<double>(zero_point));
  std::vector<float> scales = elements_of<float>(weight_scales);
  for (float& each : scales) each /= step;
  return {dequantize(quantize(x, Format::UInt8, scale, zero), Format::UInt8, scale, zero),
          constant(graph, tensor_of(DType::Float32, weight_scales.shape(), scales))};
}

Type rules::quantize(const Signature& node) {
  const FormatInfo format = info(format_in(node.attributes));
  expect(node[0].dtype == DType::Float32 && format.is_integer() && format.per_element() == 1,
         "it rounds float32 to integers of whole bytes");
  expect_parameters(node, node[0].shape);
  return {format.dtype, node[0].shape};
}

Type rules::dequantize(const Signature& node) {
  const FormatInfo format = info(format_in(node.attributes));
  expect(node[0].dtype == format.dtype, "{} is held as {}", format.name, format.dtype);
  Shape shape = node[0].shape;
  if (format.per_element() > 1) shape.back() = shape.back() * format.per_element();
  expect_parameters(node, shape);
  return {DType::Float32, shape};
}

Value expansions::quantize(std::span<const Value> operands, const Attributes& attributes) {
  return cast(rounded(operands, format_in(attributes)), info(format_in(attributes)).dtype);
}

Value expansions::dequantize(std::span<const Value> operands, const Attributes& attributes) {
  return scaled_back(as_floats(operands[0], info(format_in(attributes))), operands.subspan(1));
}

}  // namespace kiln
