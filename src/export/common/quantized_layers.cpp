#include "export/common/quantized_layers.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/elements.h"
#include "ir/quantized.h"

namespace kiln::exporting {
namespace {

// A scale or zero point with the outputs first, as [1 or outputs, groups].
std::optional<Tensor> parameter_table(Value parameter, bool is_transposed) {
  const std::optional<Tensor> values = constant_contents(parameter);
  if (!values || values->size() == 0) return std::nullopt;
  if (values->size() == 1) return values->reshaped({1, 1});
  if (values->rank() != 2) {
    return values->shape()[0] == values->size() ? std::optional(values->reshaped({values->size(), 1})) : std::nullopt;
  }
  return is_transposed ? constant_contents(transpose(parameter)) : values;
}

std::vector<float> spread_over(const Tensor& table, int64_t outputs, int64_t groups) {
  const std::vector<float> values = elements_of<float>(table);
  const int64_t rows = table.shape()[0];
  const int64_t columns = table.shape()[1];
  std::vector<float> result(outputs * groups);
  for (int64_t i = 0; i < std::ssize(result); ++i)
    result[i] = values[i / groups / (outputs / rows) * columns + i % groups / (groups / columns)];
  return result;
}

}  // namespace

std::optional<Rounding> rounding_of(Value x) {
  const size_t count = x.node().operands.size();
  if ((x.op() != Op::Quantize && x.op() != Op::Dequantize) || count < 2) return std::nullopt;
  const FormatInfo format = info(format_in(x.attributes()));
  const std::optional<double> scale = uniform_value(x.operand(1));
  const std::optional<double> zero = count > 2 ? uniform_value(x.operand(2)) : 0.0;
  if (format.bits != 8 || !scale || !zero || *scale < 0 || !std::isnormal(static_cast<float>(*scale)) ||
      *zero != std::floor(*zero) || *zero < format.min || *zero > format.max) {
    return std::nullopt;
  }
  return Rounding{format.format, static_cast<float>(*scale), static_cast<int64_t>(*zero)};
}

Tensor NarrowWeights::signed_numbers() const {
  if (format == Format::Int8 && !is_transposed) return stored;
  Tensor numbers = Tensor::empty(DType::Int8, shape);
  const float shift = format == Format::UInt8 ? 128 : 0;
  const int64_t rows = outputs();
  const int64_t length = depth();
  auto* to = numbers.data<int8_t>();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < length; ++i)
      *to++ = static_cast<int8_t>(decode(format, stored.bytes(), is_transposed ? i * rows + row : row * length + i) -
                                  shift);
  }
  return numbers;
}

std::optional<NarrowWeights> narrow_weights_of(Value dequantized, bool is_transposed) {
  if (dequantized.op() != Op::Dequantize || dequantized.rank() < 2) return std::nullopt;
  const std::optional<Tensor> stored = constant_contents(dequantized.operand(0));
  if (!stored || stored->size() == 0) return std::nullopt;
  NarrowWeights weights{format_in(dequantized.attributes()), *stored, is_transposed, evaluate(dequantized.shape(), {})};
  if (is_transposed) std::ranges::reverse(weights.shape);

  std::vector tables{tensor_of<float>(DType::Float32, {1, 1}, {1}), Tensor::zeros(DType::Float32, {1, 1})};
  for (size_t i = 1; i < dequantized.node().operands.size(); ++i) {
    const std::optional<Tensor> table = parameter_table(dequantized.operand(i), is_transposed);
    if (!table) return std::nullopt;
    tables[i - 1] = *table;
  }
  const int64_t groups = std::lcm(tables[0].shape()[1], tables[1].shape()[1]);
  weights.group_size = weights.depth() / groups;
  weights.scales = spread_over(tables[0], weights.outputs(), groups);
  weights.zero_points = spread_over(tables[1], weights.outputs(), groups);
  for (float& zero : weights.zero_points) zero -= weights.format == Format::UInt8 ? 128 : 0;
  if (std::ranges::count(weights.zero_points, 0) == std::ssize(weights.zero_points)) weights.zero_points.clear();
  return weights;
}

std::optional<QuantizedLayer> quantized_layer_of(Value layer) {
  const bool is_product = layer.op() == Op::MatMul && layer.operand(1).rank() == 2;
  if (!is_product && layer.op() != Op::Conv) return std::nullopt;
  const bool is_turned = is_product && layer.operand(1).op() == Op::Permute;
  std::optional<NarrowWeights> weights =
      narrow_weights_of(is_turned ? layer.operand(1).operand(0) : layer.operand(1), is_product && !is_turned);
  if (!weights) return std::nullopt;
  QuantizedLayer result{std::move(*weights), QuantizedLayer::Input::Float};
  if (!result.weights.is_integer()) return result;
  if (info(products_in(layer.attributes())).is_integer()) result.input = QuantizedLayer::Input::Dynamic;
  Value x = layer.operand(0);
  if (!is_product && x.op() == Op::Permute && is_legal(x.node())) x = x.operand(0);
  if (const std::optional<Rounding> rounding = x.op() == Op::Dequantize ? rounding_of(x) : std::nullopt) {
    result.input = QuantizedLayer::Input::Static;
    result.bytes = x.operand(0);
    result.rounding = *rounding;
  }
  return result;
}

std::optional<Tensor> integer_bias(const Tensor& bias, const QuantizedLayer& layer) {
  std::vector<double> steps = elements_of<double>(bias);
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i] != 0) steps[i] = std::round(steps[i] / (layer.rounding.scale * layer.weights.scales.at(i)));
    if (!(std::fabs(steps[i]) < 0x1p31)) return std::nullopt;
  }
  return tensor_of(DType::Int32, {bias.size()}, steps);
}

}  // namespace kiln::exporting
