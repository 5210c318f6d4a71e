#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "engine/rewrites/matcher.h"
#include "engine/rewrites/rewrites.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "passes/layer_weights.h"
#include "passes/quantize.h"
#include "reference/interpreter.h"

namespace kiln::engine {
namespace {

// A group is whole words in every format, and long enough to pay for its scale.
constexpr int64_t kGroupAlignment = 16;

// The operands of a `quantize` or `dequantize` after the first, if they are all constants.
struct Parameters {
  Tensor scale;
  Tensor zero_point;

  bool is_symmetric() const { return !zero_point.defined() || (is_uniform(zero_point) && zero() == 0); }
  double zero() const { return zero_point.defined() ? elements_of<double>(zero_point)[0] : 0; }
  bool has_one_zero_point() const { return !zero_point.defined() || is_uniform(zero_point); }
};

// A number for each of `count` channels, if the tensor varies along no other axis of a value of `rank`.
std::optional<std::vector<float>> by_channel(const Tensor& tensor, int rank, int axis, int64_t count) {
  const std::vector<float> values = elements_of<float>(tensor);
  if (tensor.size() == 1 && tensor.rank() <= rank) return std::vector(count, values[0]);
  const int own = axis - rank + tensor.rank();
  const bool fits = own >= 0 && tensor.rank() <= rank && tensor.shape()[own] == count && tensor.size() == count;
  return fits ? std::optional(values) : std::nullopt;
}

struct StoredWeights {
  Format format;
  Tensor values;
  Parameters parameters;
  Sizes shape;
  bool is_transposed;
  int output_axis;

  int64_t outputs() const { return shape[output_axis]; }
  int64_t depth() const { return element_count(shape) / outputs(); }

  /// For each output of a matrix with no zero points.
  std::vector<double> sums() const {
    const Tensor& scale = parameters.scale;
    const std::vector<float> scales = scale.defined() ? elements_of<float>(scale) : std::vector<float>{1};
    const Sizes groups = scale.defined() && scale.rank() == 2 ? scale.shape() : Sizes{1, 1};
    const int64_t length = shape[1] / groups[1];
    std::vector<double> totals(outputs());
    for (int64_t row = 0; row < shape[0]; ++row) {
      for (int64_t group = 0; group < groups[1]; ++group) {
        const double step = scales[row / (shape[0] / groups[0]) * groups[1] + group];
        for (int64_t column = group * length; column < (group + 1) * length; ++column)
          totals[output_axis == 0 ? row : column] += step * decode(format, values.bytes(), row * shape[1] + column);
      }
    }
    return totals;
  }
};

struct RoundedInput {
  NodeId source;
  std::vector<float> scales;
  int64_t zero_point;
  /// What one step of the rounded input is worth.
  float step;
  /// A squeeze-and-excite gate, by which `source` is multiplied first.
  std::optional<NodeId> gate;
};

class QuantizedMatcher : Matcher {
 public:
  explicit QuantizedMatcher(const Graph& graph) : Matcher(graph) {}

  std::optional<Value> operator()(const Rewriting& at) {
    note(at);
    switch (at.node.op) {
      case Op::Quantize: return info(at.node.op).expand(at.operands, at.node.attributes);
      case Op::Dequantize: return expand_dequantize(at);
      case Op::Take: return take_rows(at);
      case Op::Attention: return attention(at);
      case Op::MatMul: return layer(at);
      case Op::Conv:
      case Op::ConvTranspose: return convolution(at);
      default: return std::nullopt;
    }
  }

 private:
  Tensor constant_at(NodeId id) const {
    return graph_[id].op == Op::Constant ? graph_[id].attributes.tensor("value") : Tensor();
  }

  std::optional<Parameters> parameters_of(const Node& node) const {
    std::array<Tensor, 2> tensors;
    for (size_t i = 1; i < node.operands.size(); ++i) {
      tensors[i - 1] = constant_at(node.operands[i]);
      if (!tensors[i - 1].defined() || tensors[i - 1].size() == 0) return std::nullopt;
    }
    return Parameters{tensors[0], tensors[1]};
  }

  std::vector<Value> operands_of(const Node& node) const {
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (NodeId id : node.operands) operands.push_back(made(id));
    return operands;
  }

  // Straight after `quantize` the numbers stay floats, which keeps a NaN.
  Value expand_dequantize(const Rewriting& at) const {
    const Node& source = graph_[at.node.operands[0]];
    if (source.op != Op::Quantize || format_in(source.attributes) != format_in(at.node.attributes))
      return info(at.node.op).expand(at.operands, at.node.attributes);
    return scaled_back(rounded(operands_of(source), format_in(source.attributes)), at.operands.subspan(1));
  }

  // An embedding widens only the rows that it takes.
  std::optional<Value> take_rows(const Rewriting& at) const {
    const Node& table = graph_[at.node.operands[0]];
    if (table.op != Op::Dequantize || table.type.rank() < 2 || at.node.attributes.integer("axis") != 0)
      return std::nullopt;
    std::vector<Value> operands = operands_of(table);
    for (Value& operand : operands) {
      if (operand.rank() > 0 && operand.size(0) == table.type.shape[0]) {
        operand = take(operand, at.operands[1], 0);
      } else if (operand.rank() > 0 && operand.size(0) != 1) {
        return std::nullopt;
      }
    }
    return info(table.op).expand(operands, table.attributes);
  }

  std::optional<StoredWeights> weights_of(const Node& layer) const {
    const Node* node = &graph_[layer.operands[1]];
    const bool is_transposed =
        layer.op == Op::MatMul && node->op == Op::Permute && node->attributes.integers("order") == Sizes{1, 0};
    if (is_transposed) node = &graph_[node->operands[0]];
    if (node->op != Op::Dequantize || (layer.op == Op::MatMul && node->type.rank() != 2)) return std::nullopt;
    const Format format = format_in(node->attributes);
    const Tensor values = constant_at(node->operands[0]);
    const std::optional<Parameters> parameters = parameters_of(*node);
    if (!info(format).holds_weights || !values.defined() || values.size() == 0 || !parameters) return std::nullopt;
    return StoredWeights{format,        values,
                         *parameters,   evaluate(node->type.shape, {}),
                         is_transposed, layer.op == Op::MatMul && !is_transposed ? 1 : 0};
  }

  std::optional<RoundedInput> input_of(const Node& layer) const {
    const Node& wide = graph_[layer.operands[0]];
    if (wide.op != Op::Dequantize || graph_[wide.operands[0]].op != Op::Quantize) return std::nullopt;
    const Node& narrow = graph_[wide.operands[0]];
    const FormatInfo format = info(format_in(narrow.attributes));
    const std::optional<Parameters> in = parameters_of(narrow);
    const std::optional<Parameters> out = parameters_of(wide);
    const int rank = wide.type.rank();
    const int axis = layer.op == Op::Conv ? 1 : rank - 1;
    if (!in || !out || format.bits != 8 || format.format != format_in(wide.attributes) || !in->has_one_zero_point() ||
        !out->has_one_zero_point() || in->zero() != out->zero() || out->scale.size() != 1 ||
        !wide.type.shape[axis].is_constant()) {
      return std::nullopt;
    }
    const double zero_point = in->zero() - format.min;
    const int64_t channels = wide.type.shape[axis].constant();
    const auto scales = by_channel(in->scale, rank, axis, channels);
    if (!scales || !(zero_point >= 0 && zero_point <= 255) || zero_point != std::floor(zero_point)) return std::nullopt;
    RoundedInput input{narrow.operands[0], *scales, static_cast<int64_t>(zero_point),
                       elements_of<float>(out->scale)[0]};

    // SmoothQuant's factors join the scales.
    const auto factor_of = [&](NodeId id) {
      const Node& node = graph_[id];
      return node.op == Op::Mul && graph_[node.operands[0]].type == node.type ? std::optional(node.operands[1])
                                                                              : std::nullopt;
    };
    const Tensor smoothing = factor_of(input.source) ? constant_at(graph_[input.source].operands[1]) : Tensor();
    if (const auto factors = smoothing.defined() ? by_channel(smoothing, rank, axis, channels) : std::nullopt) {
      std::ranges::transform(input.scales, *factors, input.scales.begin(), std::divides());
      input.source = graph_[input.source].operands[0];
    }
    Shape one_each(rank, 1);
    one_each[axis] = channels;
    const Node& source = graph_[input.source];
    for (size_t side = 0; source.op == Op::Mul && side < 2 && !input.gate; ++side) {
      if (graph_[source.operands[side]].type != source.type || graph_[source.operands[1 - side]].type.shape != one_each)
        continue;
      input.source = source.operands[side];
      input.gate = source.operands[1 - side];
    }
    return input;
  }

  // Views of widened 16-bit floats, as the widening of views.
  std::optional<Value> widened_last(NodeId id) const {
    std::vector<const Node*> views;
    for (; info(graph_[id].op).kind == OpKind::View; id = graph_[id].operands[0]) views.push_back(&graph_[id]);
    const Node& node = graph_[id];
    if (node.op != Op::Dequantize || node.operands.size() > 1 || !is_half(graph_[node.operands[0]].type.dtype))
      return std::nullopt;
    Value x = made(node.operands[0]);
    for (size_t i = views.size(); i-- > 0;) x = x.graph().add(views[i]->op, {x}, views[i]->attributes);
    return dequantize(x, format_in(node.attributes));
  }

  Value attention(const Rewriting& at) const {
    std::vector<Value> operands(at.operands.begin(), at.operands.end());
    for (size_t i : {1, 2}) operands[i] = widened_last(at.node.operands[i]).value_or(operands[i]);
    return at.graph.add(at.node.op, operands, at.node.attributes);
  }

  // Null if no kernel takes these weights. The result may replace the input too.
  std::optional<Value> with_channel_scales(const Rewriting& at, const StoredWeights& weights, Value& x) const {
    const int rank = static_cast<int>(weights.shape.size());
    const Parameters& parameters = weights.parameters;
    if (!parameters.scale.defined()) return dequantize(constant(at.graph, weights.values), weights.format);
    auto scales = by_channel(parameters.scale, rank, weights.output_axis, weights.outputs());
    if (!scales || !parameters.is_symmetric()) return std::nullopt;
    const auto spread_out = [&](const std::vector<float>& row, int axis, int over) {
      Sizes shape(over, 1);
      shape[axis] = std::ssize(row);
      return constant(at.graph, tensor_of(DType::Float32, shape, row));
    };
    const FormatInfo format = info(weights.format);
    const bool has_integer_sums = format.is_integer() && format.bits == 8 && weights.depth() <= kMaxIntegerDepth;
    if (const std::optional<RoundedInput> input = has_integer_sums ? input_of(at.node) : std::nullopt) {
      const Value zero_point = scalar(at.graph, DType::UInt8, static_cast<double>(input->zero_point));
      std::vector<float> inverses = input->scales;
      for (float& each : inverses) each = 1 / each;
      Value factors = spread_out(inverses, at.node.op == Op::Conv ? 1 : x.rank() - 1, x.rank());
      if (input->gate) factors = factors * made(*input->gate);
      x = dequantize(quantize(made(input->source), Format::UInt8, factors, zero_point), Format::UInt8,
                     scalar(at.graph, DType::Float32, 1.0), zero_point);
      for (float& scale : *scales) scale *= input->step;
    }
    return dequantize(constant(at.graph, weights.values), weights.format,
                      spread_out(*scales, weights.output_axis, rank));
  }

  static std::optional<Value> with_group_scales(const Rewriting& at, const StoredWeights& weights) {
    const auto& [scale, zero_point] = weights.parameters;
    if (at.node.op != Op::MatMul || scale.rank() != 2 || scale.shape()[weights.output_axis] != weights.outputs() ||
        weights.depth() / scale.shape()[1 - weights.output_axis] % kGroupAlignment != 0) {
      return std::nullopt;
    }
    const Value values = constant(at.graph, weights.values);
    if (weights.parameters.is_symmetric()) return dequantize(values, weights.format, constant(at.graph, scale));
    if (zero_point.shape() != scale.shape()) return std::nullopt;
    const auto as_floats = [&](const Tensor& tensor) {
      return constant(at.graph, tensor_of(DType::Float32, tensor.shape(), elements_of<float>(tensor)));
    };
    return dequantize(values, weights.format, as_floats(scale), as_floats(zero_point));
  }

  // A linear layer's weights as its backward pass reads them, with their scales along the depth.
  static std::optional<Value> with_depth_scales(const Rewriting& at, const StoredWeights& weights, Value& x) {
    const Tensor& scale = weights.parameters.scale;
    if (at.node.op != Op::MatMul || weights.is_transposed || scale.rank() != 2 || scale.shape()[0] != weights.depth() ||
        weights.depth() == 1 || !weights.parameters.is_symmetric()) {
      return std::nullopt;
    }
    const Value values = constant(at.graph, weights.values);
    if (scale.shape()[1] == 1) {
      x = x * cast(constant(at.graph, scale.reshaped({scale.size()})), DType::Float32);
      return dequantize(values, weights.format);
    }
    if (weights.outputs() / scale.shape()[1] % kGroupAlignment != 0) return std::nullopt;
    return dequantize(values, weights.format, constant(at.graph, scale));
  }

  std::optional<Value> experts(const Rewriting& at) const {
    const Node* choice = expert_choice(graph_, at.node);
    if (choice == nullptr) return std::nullopt;
    const bool is_transposed = graph_[at.node.operands[1]].op == Op::Permute;
    const Node& table = graph_[choice->operands[0]];
    const Tensor values = constant_at(table.op == Op::Dequantize ? table.operands[0] : choice->operands[0]);
    if (!values.defined() || values.size() == 0) return std::nullopt;
    Value stack = constant(at.graph, values);
    if (table.op == Op::Dequantize) {
      const std::optional<Parameters> parameters = parameters_of(table);
      const Format format = format_in(table.attributes);
      if (!parameters || !parameters->is_symmetric() || !info(format).holds_weights) return std::nullopt;
      std::optional<Value> scales;
      if (const Tensor& scale = parameters->scale; scale.defined()) {
        const Sizes shape = evaluate(table.type.shape, {});
        const bool fits = is_transposed && scale.rank() == 3 && scale.shape()[0] == shape[0] &&
                          scale.shape()[1] == shape[1] &&
                          (scale.shape()[2] == 1 || shape[2] / scale.shape()[2] % kGroupAlignment == 0);
        if (!fits) return std::nullopt;
        scales = constant(at.graph, scale);
        if (scale.shape()[2] == 1)
          scales = constant(at.graph, tensor_of(DType::Float32, scale.shape(), elements_of<float>(scale)));
      }
      stack = dequantize(stack, format, scales);
    }
    const Value chosen =
        at.graph.add(Op::Take, {stack, made(choice->operands[1])}, choice->attributes.with("experts", flag(true)));
    return at.graph.add(at.node.op, {at.operands[0], is_transposed ? transpose(chosen) : chosen}, at.node.attributes);
  }

  // An input with a scale for each row, or one that meets groups of weights, enters the product as whole numbers, which
  // no kernel's rounding changes. Its scale and zero point then apply to the sums.
  std::optional<Value> product_of_bytes(const Rewriting& at, const StoredWeights& stored, Value weights) const {
    const Node& wide = graph_[at.node.operands[0]];
    if (at.node.op != Op::MatMul || wide.op != Op::Dequantize || !info(stored.format).is_integer() ||
        !stored.parameters.is_symmetric() || stored.depth() > kMaxIntegerDepth) {
      return std::nullopt;
    }
    const FormatInfo format = info(format_in(wide.attributes));
    const std::vector<Value> operands = operands_of(wide);
    const auto serves_rows = [](Value parameter) { return parameter.rank() == 0 || parameter.size(-1) == 1; };
    if (format.bits != 8 || !std::all_of(operands.begin() + 1, operands.end(), serves_rows)) return std::nullopt;
    const Node& narrow = graph_[wide.operands[0]];
    const double middle = format.min + 128;
    Value x =
        narrow.op == Op::Quantize ? rounded(operands_of(narrow), format.format) : cast(operands[0], DType::Float32);
    if (middle != 0) x = x - middle;
    const Tensor& scale = stored.parameters.scale;
    if (stored.format == Format::Int8 && (!scale.defined() || scale.size() <= stored.outputs())) {
      Sizes shape(x.rank(), 1);
      shape.back() = stored.depth();
      const Value ones = constant(at.graph, tensor_of(DType::Float32, shape, std::vector<float>(stored.depth(), 1)));
      const Value zero = scalar(at.graph, DType::UInt8, 128.0);
      x = dequantize(quantize(x, Format::UInt8, ones, zero), Format::UInt8, scalar(at.graph, DType::Float32, 1.0),
                     zero);
    }
    Value y = at.graph.add(Op::MatMul, {x, weights}, with_products(at.node.attributes, Format::Int8));
    const Value zero_point = operands.size() > 2 ? operands[2] : scalar(at.graph, DType::Float32, 0.0);
    if (uniform_value(zero_point) != middle) {
      const Value sums = constant(at.graph, tensor_of(DType::Float32, {stored.outputs()}, stored.sums()));
      y = y - (beside(y, zero_point) - middle) * sums;
    }
    return operands.size() > 1 ? y * beside(y, operands[1]) : y;
  }

  // An imported model has integers even in the layers whose kernels take only floats.
  std::optional<Value> convolution(const Rewriting& at) const {
    const std::optional<StoredWeights> stored = weights_of(at.node);
    const bool is_direct = at.node.op == Op::Conv;
    if (!stored || !info(stored->format).is_integer() ||
        (is_direct && gains_from_narrow_weights(stored->shape, at.node.attributes.integer("groups")))) {
      return is_direct ? layer(at) : std::nullopt;
    }
    const Node& weights = graph_[at.node.operands[1]];
    std::vector<Tensor> operands;
    for (NodeId id : weights.operands) operands.push_back(constant_at(id));
    const Value floats = constant(at.graph, reference::evaluate(weights.op, weights.attributes, operands));
    return at.graph.add(at.node.op, {at.operands[0], floats}, at.node.attributes);
  }

  std::optional<Value> layer(const Rewriting& at) const {
    if (const std::optional<Value> mixture = experts(at)) return mixture;
    const std::optional<StoredWeights> stored = weights_of(at.node);
    if (!stored) {
      const std::optional<Value> halves = at.node.op == Op::MatMul ? widened_last(at.node.operands[1]) : std::nullopt;
      return halves ? std::optional(at.graph.add(at.node.op, {at.operands[0], *halves}, at.node.attributes))
                    : std::nullopt;
    }
    Value x = at.operands[0];
    std::optional<Value> weights = with_channel_scales(at, *stored, x);
    if (!weights) weights = with_group_scales(at, *stored);
    if (!weights) weights = with_depth_scales(at, *stored, x);
    if (!weights) return std::nullopt;
    if (stored->is_transposed) weights = transpose(*weights);
    const std::optional<Value> whole =
        x.id() == at.operands[0].id() ? product_of_bytes(at, *stored, *weights) : std::nullopt;
    return whole ? *whole : at.graph.add(at.node.op, {x, *weights}, at.node.attributes);
  }
};

}  // namespace

Graph match_quantized_layers(const Graph& graph) { return rewrite(graph, QuantizedMatcher(graph)); }

}  // namespace kiln::engine
