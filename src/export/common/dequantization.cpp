#include "export/common/dequantization.h"

#include <algorithm>

#include "core/elements.h"
#include "export/common/decompositions.h"
#include "ir/quantized.h"

namespace kiln::exporting {
namespace {

// Anything smaller is as well folded into floats.
constexpr int64_t kMinNarrowElements = 256;

Attributes naming(Format format) { return {{"format", std::string(to_text(format))}}; }

// A `dequantize` of constants, as a widening and what follows it.
struct Parts {
  Value numbers;
  std::vector<Value> parameters;
};

std::optional<Parts> parts_of(Value x) {
  if (x.op() != Op::Dequantize || !is_constant_view(x.operand(0)) || product(x.shape()).constant() < kMinNarrowElements)
    return std::nullopt;
  const Format format = format_in(x.attributes());
  if (format == Format::UInt8 || format == Format::Int16 || format == Format::Float32) return std::nullopt;
  Parts parts{widening(x.operand(0), format)};
  for (size_t i = 1; i < x.node().operands.size(); ++i) parts.parameters.push_back(x.operand(i));
  return parts;
}

// Only the rows that are asked for are scaled.
std::optional<Value> looked_up(const Rewriting& at) {
  std::optional<Parts> parts = at.node.attributes.integer("axis") == 0 ? parts_of(at.operands[0]) : std::nullopt;
  if (!parts) return std::nullopt;
  for (Value& parameter : parts->parameters) {
    if (parameter.rank() == 0 || parameter.size(0) == 1) continue;
    if (parameter.size(0) != parts->numbers.size(0)) return std::nullopt;
    parameter = take(parameter, at.operands[1], 0);
  }
  return scaled_by_groups(take(parts->numbers, at.operands[1], 0), parts->parameters);
}

std::optional<Value> as_rounded_pair(const Rewriting& at) {
  const Value x = at.copy();
  const std::optional<Rounding> rounding = rounding_of(x);
  const Value bytes = x.operand(0);
  if (!rounding || is_constant_view(bytes)) return std::nullopt;
  const bool is_pair = bytes.op() == Op::Quantize && rounding_of(bytes) == rounding;
  return rounded_pair(is_pair ? bytes.operand(0) : x, *rounding);
}

void require_integer_form(Value layer) {
  const std::optional<QuantizedLayer> found = quantized_layer_of(layer);
  const Value x = layer.operand(0);
  const bool is_calibrated = x.op() == Op::Dequantize && x.node().operands.size() > 1 &&
                             is_constant_view(x.operand(1)) && !is_constant_view(x.operand(0));
  if (!found || !found->weights.is_integer() || !is_calibrated) return;
  // Training gives a zero point to a channel whose weights have one sign. These layers lose little in float32.
  if (layer.op() == Op::Conv && found->weights.shape[1] == 1) return;
  require<UnsupportedError>(found->input == QuantizedLayer::Input::Static,
                            "a static layer's input must have 8 bits and one scale");
  require<UnsupportedError>(
      is_by_channel(found->weights) && info(found->weights.format).bits <= 8,
      "a static layer's weights must be symmetric, of at most 8 bits, and scaled by channel or tensor");
}

}  // namespace

Value legal_dequantize(std::span<const Value> operands, Format format) {
  return mark_legal(Op::Dequantize, operands, naming(format));
}

Value widening(Value numbers, Format format) { return legal_dequantize({&numbers, 1}, format); }

bool is_widening(Value x) { return x.op() == Op::Dequantize && is_legal(x.node()) && x.node().operands.size() == 1; }

bool is_narrow_constant(Value x) {
  return x.op() == Op::Dequantize && is_legal(x.node()) && is_constant_view(x.operand(0));
}

Value float_constant(Graph& graph, const Tensor& values) {
  const Value stored = constant(graph, values);
  return values.dtype() == DType::Float16 ? widening(stored, Format::Float16) : stored;
}

Value as_image_weights(Value weights) {
  std::vector<Value> parts = operands_of(weights);
  for (Value& part : parts) part = part.rank() == 0 ? part : unsqueeze(part, 2);
  return weights.graph().add(Op::Dequantize, parts, weights.attributes());
}

Value rounded_pair(Value x, const Rounding& rounding) {
  std::vector operands{x, scalar(x.graph(), DType::Float32, rounding.scale),
                       scalar(x.graph(), DType::Int8, static_cast<double>(rounding.signed_zero_point()))};
  operands[0] = mark_legal(Op::Quantize, operands, naming(Format::Int8));
  return legal_dequantize(operands, Format::Int8);
}

Graph arrange_quantization(const Graph& graph, const RewriteRule& rule, Refusals& refusals) {
  if (std::ranges::count(graph.nodes(), Op::Dequantize, &Node::op) == 0) return graph;
  return remove_dead_nodes(rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    try {
      if (at.node.op == Op::MatMul || at.node.op == Op::Conv) require_integer_form(at.copy());
      if (const std::optional<Value> result = rule(at)) return result;
    } catch (const UnsupportedError& error) {
      refusals.add(at.node, error.what());
    }
    if (at.node.op == Op::Take) return looked_up(at);
    return at.node.op == Op::Dequantize ? as_rounded_pair(at) : std::nullopt;
  }));
}

Value layer_with(const Rewriting& at, Value x, Value weights) {
  return at.graph.add(at.node.op, {x, at.node.op == Op::MatMul ? transpose(weights) : weights}, at.node.attributes);
}

Value for_each_output(const Rewriting& at, const std::vector<float>& values) {
  const Value row = constant(at.graph, tensor_of(DType::Float32, {std::ssize(values)}, values));
  return at.node.op == Op::Conv ? spread(row, 1, at.node.type.rank()) : row;
}

Value with_scales_after(const Rewriting& at, Value x, const NarrowWeights& weights) {
  Value numbers = constant(at.graph, weights.stored);
  Format format = weights.format;
  if (format == Format::UInt8 || (weights.is_transposed && weights.is_integer())) {
    numbers = constant(at.graph, weights.signed_numbers());
    format = Format::Int8;
  } else if (weights.is_transposed) {
    numbers = transpose(numbers);
  }
  const Value result = layer_with(at, x, widening(numbers, format));
  return std::ranges::count(weights.scales, 1) == weights.outputs() ? result
                                                                    : result * for_each_output(at, weights.scales);
}

Value scaled_by_groups(Value numbers, std::span<const Value> parameters) {
  std::vector<Value> wide;
  for (const Value each : parameters) {
    const bool stays_narrow = each.dtype() == DType::BFloat16 && is_constant_view(each);
    wide.push_back(stays_narrow ? widening(each, Format::BFloat16) : each);
  }
  const Dim groups = wide.empty() || wide[0].rank() == 0 ? Dim(1) : wide[0].size(-1);
  const auto has_those_groups = [&](Value each) { return each.rank() == 0 || each.size(-1) == groups; };
  if (groups == 1 || !std::ranges::all_of(wide, has_those_groups)) return scaled_back(numbers, wide);
  // With an axis for a group's members, no runtime need spell out a scale for each weight.
  Shape shape = numbers.shape();
  shape.back() = groups;
  shape.push_back(floor_divide(numbers.size(-1), groups));
  for (Value& each : wide) each = each.rank() == 0 ? each : unsqueeze(each, -1);
  return reshape(scaled_back(reshape(numbers, shape), wide), numbers.shape());
}

Value lower_dequantize(const Rewriting& at) {
  const std::optional<Parts> parts = parts_of(at.copy());
  return parts ? scaled_by_groups(parts->numbers, parts->parameters) : decompose(at);
}

}  // namespace kiln::exporting
