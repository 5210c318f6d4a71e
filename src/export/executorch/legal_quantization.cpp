// Puts quantisation in the forms that the runtime has, marked as legal. What is left unmarked becomes float arithmetic.
#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "export/executorch/lowering.h"
#include "formats/executorch/xnnpack.h"
#include "ir/quantized.h"
#include "passes/rounding.h"

namespace kiln::executorch {
namespace {

using namespace exporting;  // NOLINT(google-build-using-namespace)

// XNNPACK's operators all take int8, and only some uint8.
std::optional<Value> legal_rounding(const Rewriting& at) {
  const Value numbers = at.operands[0];
  const std::optional<Rounding> rounding = numbers.op() == Op::Quantize ? rounding_of(numbers) : std::nullopt;
  if (!rounding || rounding != rounding_of(at.copy()) || is_constant_view(numbers.operand(0)) ||
      !fits_xnnpack(at.graph, at.node.type)) {
    return std::nullopt;
  }
  return rounded_pair(numbers.operand(0), *rounding);
}

// Symmetric weights with positive scales, and what each group of them then lacks.
struct LegalWeights {
  Format format;
  Tensor numbers;
  Tensor scales;
  Tensor offsets;

  Value in(Graph& graph) const {
    return legal_dequantize(std::vector{constant(graph, numbers), constant(graph, scales)}, format);
  }
};

Tensor packed(const NarrowWeights& weights) {
  if (weights.format == Format::Int4 && !weights.is_transposed) return weights.stored;
  const Tensor numbers = weights.signed_numbers();
  const std::span all(numbers.data<int8_t>(), numbers.size());
  const auto [least, most] = std::ranges::minmax(all);
  require<UnsupportedError>(least >= info(Format::Int4).min && most <= info(Format::Int4).max,
                            "XNNPACK has groups only of 4-bit weights. Give 8-bit ones a scale for each channel");
  Tensor pairs = Tensor::empty(DType::UInt8, {weights.outputs(), weights.depth() / 2});
  for (int64_t i = 0; i < pairs.size(); ++i) pairs.data<uint8_t>()[i] = (all[2 * i] & 15) | (all[2 * i + 1] & 15) << 4;
  return pairs;
}

LegalWeights legal_weights(const NarrowWeights& weights, bool may_pack) {
  // A scale of zero is refused too, and this one leaves nothing of its weights either.
  constexpr float kLeastScale = 1e-30F;
  const bool has_groups = weights.groups() > 1;
  require<UnsupportedError>(info(weights.format).bits <= 8, "XNNPACK has no {} weights", weights.format);
  require<UnsupportedError>(!has_groups || weights.group_size % xnn::kGroupAlignment == 0,
                            "its weights are in groups of {}, but XNNPACK's must be a multiple of {}",
                            weights.group_size, xnn::kGroupAlignment);
  const bool packs = has_groups || (may_pack && weights.format == Format::Int4 && weights.depth() % 2 == 0);
  LegalWeights result{packs ? Format::Int4 : Format::Int8, packs ? packed(weights) : weights.signed_numbers()};
  std::vector<float> scales = weights.scales;
  std::vector<float> offsets(scales.size());
  if (std::ranges::min(scales) < 0) result.numbers = result.numbers.clone();
  const int64_t group_bytes = info(result.format).bytes(weights.group_size);
  for (int64_t i = 0; i < std::ssize(scales); ++i) {
    require<UnsupportedError>(std::isfinite(scales[i]), "a scale of its weights is not finite");
    offsets[i] = weights.zero_points.empty() ? 0 : -scales[i] * weights.zero_points[i];
    if (scales[i] < 0) {  // -n is ~n + 1, and only ~n is always in range
      for (std::byte& byte : std::span(result.numbers.bytes() + i * group_bytes, group_bytes)) byte = ~byte;
      offsets[i] -= scales[i];
    }
    scales[i] = std::max(std::fabs(scales[i]), kLeastScale);
  }
  Sizes shape(weights.shape.size(), 1);
  shape[0] = weights.outputs();
  shape[1] = weights.groups();
  result.scales = tensor_of(has_groups ? DType::BFloat16 : DType::Float32, shape, scales);
  if (std::ranges::count(offsets, 0) < std::ssize(offsets))
    result.offsets =
        narrowed_if_exact(tensor_of(DType::Float32, shape, offsets), has_groups ? DType::Float16 : DType::Float32);
  return result;
}

// An offset that a group of weights shares multiplies the sum of their inputs.
Value offset_product(Value x, const Tensor& offsets) {
  const int64_t groups = offsets.shape()[1];
  Shape shape = x.shape();
  shape.back() = groups;
  const Value sums = reshape(sum(reshape(x, {product(shape), floor_divide(x.size(-1), groups)}), {1}), shape);
  return matmul(sums, transpose(float_constant(x.graph(), offsets)));
}

Value offset_convolution(Value x, const Attributes& attributes, Sizes shape, const Tensor& offsets) {
  Graph& graph = x.graph();
  shape[0] = attributes.integer("groups");
  const Value ones = constant(graph, tensor_of(DType::Float32, shape, std::vector<float>(element_count(shape), 1)));
  const Value sums = graph.add(Op::Conv, {x, ones}, with_products(attributes, Format::Float32));
  require<UnsupportedError>(shape[0] == 1 || shape[0] == offsets.size(),
                            "XNNPACK has no grouped convolution whose weights have zero points");
  return sums * spread(flatten(constant(graph, offsets)), 1, x.rank());
}

// The runtime's table has a row for each index, so a stack of matrices becomes one of their elements.
std::optional<Value> legal_lookup(const Rewriting& at, bool has_kernels) {
  const Value table = at.operands[0];
  if (table.op() != Op::Dequantize || table.rank() < 2 || at.node.attributes.integer("axis") != 0 ||
      !is_constant_view(table.operand(0))) {
    return std::nullopt;
  }
  std::vector<Value> parts;
  for (const Value part : operands_of(table)) {
    const bool has_rows =
        part.rank() > 0 && std::equal(table.shape().begin(), table.shape().end() - 1, part.shape().begin());
    if (!has_rows && product(part.shape()) != 1) return std::nullopt;
    parts.push_back(has_rows ? reshape(part, {part.size(0), product(std::span(part.shape()).subspan(1))})
                             : reshape(part, {}));
  }
  const std::optional<NarrowWeights> weights =
      narrow_weights_of(at.graph.add(Op::Dequantize, parts, table.attributes()));
  if (!weights) return std::nullopt;
  if (!has_kernels || !weights->is_integer() || info(weights->format).bits > 8) {
    for (Value& part : parts) part = part.rank() == 0 ? part : take(part, flatten(at.operands[1]), 0);
    return reshape(at.graph.add(Op::Dequantize, parts, table.attributes()), at.node.type.shape);
  }
  const Sizes shape{weights->outputs(), weights->groups()};
  const bool packs = weights->format == Format::Int4;
  const Tensor scales = tensor_of(DType::Float32, shape, weights->scales);
  const bool is_symmetric = weights->zero_points.empty();
  parts = {constant(at.graph, packs ? weights->stored : weights->signed_numbers()),
           constant(at.graph, is_symmetric ? narrowed_if_exact(scales, DType::BFloat16) : scales)};
  if (!is_symmetric) parts.push_back(constant(at.graph, tensor_of(DType::Float32, shape, weights->zero_points)));
  const Value legal = legal_dequantize(parts, packs ? Format::Int4 : Format::Int8);
  return reshape(mark_legal(Op::Take, std::vector{legal, at.operands[1]}, at.node.attributes), at.node.type.shape);
}

std::optional<Value> legal_layer(const Rewriting& at, bool delegates) {
  const bool is_product = at.node.op == Op::MatMul;
  Value x = at.operands[0];
  Attributes attributes = at.node.attributes;
  // XNNPACK finds a row's scale itself.
  if (x.op() == Op::Dequantize && x.operand(0).op() == Op::Quantize && x.operand(0).attributes().flag("dynamic")) {
    x = x.operand(0).operand(0);
    attributes = with_products(attributes, Format::Int8);
  }
  const std::optional<QuantizedLayer> layer =
      quantized_layer_of(at.graph.add(at.node.op, {x, at.operands[1]}, attributes));
  if (!layer) return std::nullopt;
  const NarrowWeights& weights = layer->weights;
  const bool fits = delegates && fits_xnnpack(at.graph, x.type()) && fits_xnnpack(at.graph, at.node.type) &&
                    (is_product || x.rank() <= 4);
  const auto with_weights = [&](Value values) {
    if (is_product) return at.graph.add(Op::MatMul, {x, transpose(values)}, attributes);
    return at.graph.add(Op::Conv, {x, values}, attributes);
  };
  if (!weights.is_integer()) {
    const Value source = is_product && !weights.is_transposed ? at.operands[1].operand(0) : at.operands[1];
    if (!fits || weights.format != Format::Float16 || source.node().operands.size() > 1) return std::nullopt;
    const Value values = weights.is_transposed ? transpose(source.operand(0)) : source.operand(0);
    return with_weights(float_constant(at.graph, constant_contents(values).value()));
  }
  require<UnsupportedError>(delegates, "only XNNPACK has layers with integer weights, so leave out delegate=None");
  require<UnsupportedError>(fits,
                            "XNNPACK has integer weights only in linear layers and in convolutions over one or "
                            "two axes, whose sizes do not come from the data");
  require<UnsupportedError>(is_product || layer->input != QuantizedLayer::Input::Float || weights.shape[1] == 1,
                            "XNNPACK has no convolution of floats with integer weights. Quantise its input too");
  const LegalWeights legal = legal_weights(weights, is_product && layer->input != QuantizedLayer::Input::Static);
  const Value result = with_weights(legal.in(at.graph));
  if (!legal.offsets.defined()) return result;
  return result + (is_product ? offset_product(x, legal.offsets)
                              : offset_convolution(x, attributes, weights.shape, legal.offsets));
}

}  // namespace

Graph with_legal_quantization(const Graph& graph, bool delegates, Refusals& refusals) {
  if (std::ranges::count(graph.nodes(), Op::Dequantize, &Node::op) == 0) return graph;
  return remove_dead_nodes(rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    try {
      switch (at.node.op) {
        case Op::Dequantize: return delegates ? legal_rounding(at) : std::nullopt;
        case Op::Take: return legal_lookup(at, delegates);
        case Op::MatMul:
        case Op::Conv: return legal_layer(at, delegates);
        default: return std::nullopt;
      }
    } catch (const UnsupportedError& error) {
      refusals.add(at.node, error.what());
      return std::nullopt;
    }
  }));
}

std::optional<Rounding> held_in_bytes(Value x) {
  while (x.op() == Op::Reshape || (x.op() == Op::Permute && !is_legal(x.node()))) x = x.operand(0);
  const bool is_held = x.op() == Op::Dequantize && is_legal(x.node()) && !is_narrow_constant(x);
  return is_held ? rounding_of(x) : std::nullopt;
}

Value uniform_bytes(Graph& graph, const Sizes& shape, double value) {
  Sizes one_each(shape.size(), 1);
  one_each[0] = shape[0];
  return LegalWeights{Format::Int8, tensor_of(DType::Int8, shape, std::vector<float>(element_count(shape), 1)),
                      tensor_of(DType::Float32, one_each, std::vector(shape[0], value))}
      .in(graph);
}

}  // namespace kiln::executorch
