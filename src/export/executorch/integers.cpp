// Narrow weights, and the operators that go from bytes to bytes. A rounded value is the bytes of its `quantize`, and
// becomes floats again only for a reader that needs them.
#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "export/common/channels_last.h"
#include "export/executorch/translator.h"
#include "formats/executorch/layout.h"
#include "ir/quantized.h"

namespace kiln::executorch {
namespace {

using exporting::constant_contents;
using exporting::Rounding;
using xnn::Kind;
using Scheme = xnn::Quantization::Scheme;

// Of what one step of an operand is worth in steps of the result, as XNNPACK's fixed-point arithmetic needs.
constexpr float kMostRatio = 256;
constexpr float kLeastRatioOfSums = 0x1p-10F;
constexpr float kLeastRatioOfProducts = 0x1p-16F;

xnn::Quantization quantization_of(const Rounding& rounding) {
  return {Scheme::PerTensor, tensor_of<float>(DType::Float32, {}, {rounding.scale}), rounding.zero_point};
}

// The runtime's 4-bit numbers have 8 added.
Tensor with_offset(const Tensor& pairs, bool swaps_halves) {
  Tensor result = pairs.clone();
  for (uint8_t& pair : std::span(result.data<uint8_t>(), result.size()))
    pair = (swaps_halves ? pair << 4 | pair >> 4 : pair) ^ 0x88;
  return result;
}

// Narrows the node's bounds to a clamp's, unless that leaves less than two numbers of the grid.
bool take_bounds(xnn::Node& node, Value clamp, const Rounding& rounding) {
  const auto step = [&](const char* name) {
    return std::clamp(std::round(clamp.attributes().real(name) / rounding.scale) + rounding.zero_point, -128.0, 127.0);
  };
  if (!(step("min") < step("max"))) return false;
  if (step("min") > -128) node.min = static_cast<float>(clamp.attributes().real("min"));
  if (step("max") < 127) node.max = static_cast<float>(clamp.attributes().real("max"));
  return true;
}

Type as_bytes(Value x) { return {DType::Int8, x.shape()}; }

}  // namespace

Slot Translator::scaled_constant(const Tensor& numbers, xnn::Quantization quantization) {
  const Slot result = add(edge_.values[emit_constant(numbers)]);
  edge_.quantizations.emplace(result, std::move(quantization));
  return result;
}

Slot Translator::narrow_weights(Value weights) {
  Value numbers = weights.operand(0);
  if (weights.rank() == 4) numbers = exporting::channels_last(numbers);
  if (numbers.dtype() == DType::Float16) return slot(numbers);
  const Tensor stored = constant_contents(numbers).value();
  const Tensor scales = constant_contents(weights.operand(1)).value();
  const bool is_packed = format_in(weights.attributes()) == Format::Int4;
  const bool has_groups = scales.size() > scales.shape()[0];
  return scaled_constant(is_packed ? with_offset(stored, false) : stored,
                         {.scheme = has_groups ? Scheme::PerGroup : Scheme::PerChannel,
                          .scales = has_groups ? scales : scales.reshaped({scales.size()}),
                          .is_packed = is_packed});
}

// A pointwise convolution is a linear layer, and then each pixel has a scale of its own.
Slot Translator::layer_of_floats(Value layer, xnn::Node node, Slot data, Value weights, const Type& result) {
  const bool is_product = layer.op() == Op::MatMul;
  if (weights.operand(0).dtype() == DType::Float16) return add_node(node, {data, narrow_weights(weights)}, result);
  if (!is_product && node.group_inputs == 1) {  // XNNPACK has no such depthwise kernel, and the weights are few
    std::vector<float> values = elements_of<float>(constant_contents(weights.operand(0)).value());
    const std::vector<float> scales = elements_of<float>(constant_contents(weights.operand(1)).value());
    for (size_t i = 0; i < values.size(); ++i) values[i] *= scales[i / (values.size() / scales.size())];
    const Sizes shape{std::ssize(scales), node.sizes[0], node.sizes[1], 1};
    return add_node(node, {data, emit_constant(tensor_of(DType::Float32, shape, values))}, result);
  }
  Slot numbers = narrow_weights(weights);
  const Sizes ones{1, 1};
  const Sizes zeros{0, 0};
  if (!is_product && node.groups == 1 && node.sizes == ones && node.window.stride == ones &&
      node.window.pad_before == zeros && node.window.pad_after == zeros) {
    numbers = scaled_constant(edge_.tensor(numbers)->data.reshaped({node.group_outputs, node.group_inputs}),
                              edge_.quantizations.at(numbers));
    node = {Kind::FullyConnected};
  }
  const bool rounds = !is_product || info(products_in(layer.attributes())).is_integer() ||
                      edge_.quantizations.at(numbers).scheme == Scheme::PerGroup;
  const Slot out = add_node(node, {data, numbers}, result);
  if (rounds) edge_.steps.back().rounded_axes = node.kind == Kind::FullyConnected ? 1 : 3;
  return out;
}

// The kernels for 4-bit tables do not check an index, but the graph has by now.
Slot Translator::embedding(Value x) {
  const Value table = x.operand(0);
  const Tensor stored = constant_contents(table.operand(0)).value();
  const FormatInfo format = info(format_in(table.attributes()));
  const bool is_packed = format.format == Format::Int4;
  return call(
      is_packed ? "quantized_decomposed::embedding_4bit.dtype_out" : "quantized_decomposed::embedding_byte.dtype_out",
      {emit_constant(is_packed ? with_offset(stored, true) : stored), slot(table.operand(1)),
       table.node().operands.size() > 2 ? slot(table.operand(2)) : none(), integer(format.min), integer(format.max),
       slot(x.operand(1)), integer(pte::code_of(DType::Float32))},
      x.type());
}

Slot Translator::bytes_of(Value x) {
  if (x.op() == Op::Dequantize) return slot(x.operand(0));
  const Slot source = bytes_of(x.operand(0));
  if (x.op() == Op::Reshape || exporting::is_only_reshape(x)) return view(source, as_bytes(x));
  return add_bytes({.kind = Kind::Transpose, .first = x.attributes().integers("order")}, {source}, x,
                   held_in_bytes(x).value());
}

Slot Translator::add_bytes(xnn::Node node, std::vector<Slot> inputs, Value like, const Rounding& rounding) {
  const Slot result = add_node(std::move(node), std::move(inputs), as_bytes(like));
  edge_.quantizations.emplace(result, quantization_of(rounding));
  return result;
}

// `x` is the layer's result, with or without its bias.
std::optional<Slot> Translator::integer_layer(Value x, const xnn::Node& bounds, const Rounding& rounding) {
  Value result = x;
  std::optional<Tensor> bias;
  if (x.op() == Op::Add && x.operand(0).shape() == x.shape() && has_one_reader(x.operand(0))) {
    const std::optional<Value> row = exporting::as_bias(x.operand(1), x, x.rank() - 1);
    bias = row ? constant_contents(*row) : std::nullopt;
    if (bias) result = x.operand(0);
  }
  while (result.op() == Op::Reshape && result.rank() > 0 && result.operand(0).rank() > 0 &&
         result.operand(0).size(-1) == result.size(-1) && has_one_reader(result.operand(0))) {
    result = result.operand(0);
  }
  const Value layer = exporting::channels_last_layer(result).value_or(result);
  std::optional<exporting::QuantizedLayer> parts = exporting::quantized_layer_of(layer);
  if (!parts || parts->weights.format != Format::Int8) return std::nullopt;
  const bool is_product = layer.op() == Op::MatMul;
  const Value data = is_product ? layer.operand(0) : exporting::channels_last_data(layer);
  const std::optional<Rounding> input = held_in_bytes(data);
  if (!input || !(std::ranges::max(parts->weights.scales) * input->scale / rounding.scale < kMostRatio - 1))
    return std::nullopt;
  parts->rounding = *input;
  if (bias) {
    bias = exporting::integer_bias(*bias, *parts);
    if (!bias) return std::nullopt;
  }
  xnn::Node node = is_product ? xnn::Node{Kind::FullyConnected} : window_node(layer);
  std::tie(node.min, node.max) = std::pair(bounds.min, bounds.max);
  std::vector inputs{bytes_of(data), narrow_weights(is_product ? layer.operand(1).operand(0) : layer.operand(1))};
  if (bias) {
    std::vector<float> scales = parts->weights.scales;
    for (float& scale : scales) scale = std::max(scale * input->scale, std::numeric_limits<float>::min());
    inputs.push_back(scaled_constant(*bias, {Scheme::PerChannel, tensor_of(DType::Float32, bias->shape(), scales)}));
  }
  const Slot out = add_bytes(node, inputs, result, rounding);
  return result.shape() == x.shape() ? out : view(out, as_bytes(x));
}

std::optional<Slot> Translator::integer_arithmetic(Value x, xnn::Node node, const Rounding& rounding) {
  if (x.op() != Op::Add && x.op() != Op::Sub && x.op() != Op::Mul) return std::nullopt;
  std::vector<Value> operands = unbroadcast_operands(x);
  const std::optional<Rounding> a = held_in_bytes(operands[0]);
  const std::optional<Rounding> b = held_in_bytes(operands[1]);
  if (!a || !b) return std::nullopt;
  const auto suits = [&](float scale, float least) {
    return scale / rounding.scale >= least && scale / rounding.scale < kMostRatio;
  };
  if (x.op() == Op::Mul ? !suits(a->scale * b->scale, kLeastRatioOfProducts)
                        : !suits(a->scale, kLeastRatioOfSums) || !suits(b->scale, kLeastRatioOfSums)) {
    return std::nullopt;
  }
  node.kind = x.op() == Op::Mul ? Kind::Multiply : (x.op() == Op::Add ? Kind::Add : Kind::Subtract);
  return add_bytes(node, {bytes_of(operands[0]), bytes_of(operands[1])}, x, rounding);
}

// The operators that take no bounds.
std::optional<Slot> Translator::integer_function(Value x, const Rounding& rounding) {
  const auto shares_grid = [&](Value y) { return held_in_bytes(y) == rounding; };
  if (const std::optional<Value> layer = exporting::channels_last_layer(x)) {
    const Value data = exporting::channels_last_data(*layer);
    if (layer->op() != Op::MaxPool || !shares_grid(data)) return std::nullopt;
    return add_bytes(window_node(*layer), {bytes_of(data)}, x, rounding);
  }
  if (const std::optional<Value> total = absorbed_mean(x)) {
    if (total->attributes().integers("axes") != Sizes{x.rank() - 3, x.rank() - 2} || !held_in_bytes(total->operand(0)))
      return std::nullopt;
    return add_bytes({.kind = Kind::GlobalAverage, .flags = xnn::kKeepAxes}, {bytes_of(total->operand(0))}, x,
                     rounding);
  }
  if (x.op() == Op::Concat && x.node().operands.size() <= xnn::kMaxConcatParts) {
    const std::vector<Value> parts = unbroadcast_operands(x);
    if (parts.size() < 2 || !std::ranges::all_of(parts, shares_grid)) return std::nullopt;
    std::vector<Slot> inputs;
    for (const Value part : parts) inputs.push_back(bytes_of(part));
    return add_bytes({.kind = xnn::concatenation_of(parts.size()), .first = {x.attributes().integer("axis")}}, inputs,
                     x, rounding);
  }
  // Each is a table of 256 bytes.
  constexpr std::pair<Op, Kind> kTables[] = {{Op::Sigmoid, Kind::Sigmoid},
                                             {Op::Tanh, Kind::Tanh},
                                             {Op::HardSwish, Kind::HardSwish},
                                             {Op::Gelu, Kind::Gelu},
                                             {Op::GeluTanh, Kind::GeluTanh}};
  for (const auto& [op, kind] : kTables) {
    if (x.op() == op && held_in_bytes(x.operand(0))) return add_bytes({kind}, {bytes_of(x.operand(0))}, x, rounding);
  }
  return std::nullopt;
}

Slot Translator::rounded(Value x, const Rounding& rounding) {
  if (held_in_bytes(x) == rounding) return bytes_of(x);
  if (has_one_reader(x)) {
    xnn::Node node{Kind::Clamp};
    const bool is_clamped = x.op() == Op::Clamp && take_bounds(node, x, rounding);
    const Value source = is_clamped ? x.operand(0) : x;
    if (held_in_bytes(source) == rounding) return add_bytes(node, {bytes_of(source)}, x, rounding);
    std::optional<Slot> result;
    if (has_one_reader(source)) result = integer_layer(source, node, rounding);
    if (has_one_reader(source) && !result) result = integer_arithmetic(source, node, rounding);
    if (!result) result = integer_function(x, rounding);
    if (result) return *result;
    if (x.op() == Op::Reshape) return view(rounded(x.operand(0), rounding), as_bytes(x));
  }
  return add_bytes({Kind::Convert}, {slot(x)}, x, rounding);
}

}  // namespace kiln::executorch
