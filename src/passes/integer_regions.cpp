#include "passes/integer_regions.h"

#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/rounding.h"

namespace kiln {
namespace {

// The values that a byte stands for.
struct Grid {
  float scale;
  int64_t zero_point;
};

constexpr Grid kSigmoidGrid{1.0F / 256, 0};

Grid grid_over(const std::vector<double>& range) {
  require<FileError>(range.size() == 2 && std::isfinite(range[1] - range[0]), "A calibrated range is damaged.");
  const double least = std::min(range[0], 0.0);
  const double width = std::max(range[1], 0.0) - least;
  const double scale = width > 1e-12 ? width / 255 : 1;
  return {static_cast<float>(scale), std::lround(-least / scale)};
}

Value on_grid(Value x, const Grid& grid) { return rounded_to_uint8(x, grid.scale, grid.zero_point); }

// Below this an activation is flat, so its input's range need not reach further.
double flat_below(Op op) {
  switch (op) {
    case Op::HardSwish: return -3;
    case Op::Gelu:
    case Op::GeluTanh: return -4;
    case Op::Silu: return -8;
    default: return -HUGE_VAL;
  }
}

bool is_plain_view(Op op) { return op == Op::Reshape || op == Op::Permute || op == Op::Slice; }

bool is_image_mean(const Graph& graph, const Node& node) {
  if (node.op != Op::Div || graph[node.operands[0]].op != Op::Sum) return false;
  const Node& total = graph[node.operands[0]];
  return total.type.rank() == 4 && total.attributes.integers("axes") == Sizes{2, 3} &&
         graph[node.operands[1]].type.rank() == 0;
}

Tensor tensor_at(const Graph& graph, NodeId id) {
  return graph[id].op == Op::Constant ? graph[id].attributes.tensor("value") : Tensor();
}

// One number for each place on `axis` of `whole`, if that is what the node holds.
std::vector<float> channel_constant(const Graph& graph, NodeId id, const Type& whole, int axis) {
  const Tensor values = tensor_at(graph, id);
  if (!values.defined()) return {};
  const int own = axis - whole.rank() + values.rank();
  const bool fits = own >= 0 && whole.shape[axis] == values.size() && values.shape()[own] == values.size();
  return fits || (values.size() == 1 && whole.shape[axis] == 1) ? elements_of<float>(values) : std::vector<float>();
}

// Weights with their outputs first: float32 with no scales, or int8 with one for each output.
struct Weights {
  Tensor numbers;
  std::vector<float> scales;

  int64_t outputs() const { return numbers.shape()[0]; }
  int64_t depth() const { return numbers.size() / outputs(); }

  void round_again(const std::vector<float>& factors, int64_t groups) {
    const int64_t inputs = numbers.shape()[1];
    const std::vector<float> steps = factors.empty() ? std::vector<float>(groups * inputs, 1) : factors;
    const std::vector<Signal> signals(inputs);
    std::vector<float> values = elements_of<float>(numbers);
    numbers = Tensor::empty(DType::Int8, numbers.shape());
    scales.resize(outputs(), 1);
    for (int64_t output = 0; output < outputs(); ++output) {
      const std::span row = std::span(values).subspan(output * depth(), depth());
      const int64_t first = output / (outputs() / groups) * inputs;
      scales[output] *= scale_to_bytes(row, std::span(steps).subspan(first, inputs), true);
      round_to_cancel(row, signals, numbers.data<int8_t>() + output * depth());
    }
  }

  // A channel that training has all but silenced has a scale at which its bias would not fit in 32 bits.
  void make_room_for(const std::vector<float>& bias, float input_scale) {
    const float least = std::max(std::ranges::max(scales) * 0x1p-20F, 1e-20F);
    bool is_own = false;
    for (int64_t output = 0; output < outputs(); ++output) {
      const float needed = std::max(least, bias.empty() ? 0 : std::fabs(bias[output]) / input_scale * 0x1p-30F);
      if (scales[output] >= needed) continue;
      if (!std::exchange(is_own, true)) numbers = numbers.clone();
      for (int8_t& number : std::span(numbers.data<int8_t>() + output * depth(), depth()))
        number = static_cast<int8_t>(static_cast<float>(number) * (scales[output] / needed));
      scales[output] = needed;
    }
  }
};

struct IntegerLayer {
  Weights weights;
  /// Its input before the quantiser rounded it, and before any factors.
  NodeId source;
  std::vector<float> factors;
  std::optional<Grid> input_grid;
  std::optional<NodeId> biased;
  std::vector<float> bias;
};

class Rounder {
 public:
  Rounder(const Graph& graph, IntegerResults results)
      : graph_(graph),
        results_(results),
        readers_(graph.size()),
        uses_(graph.use_counts()),
        leaders_(graph.size(), -1),
        is_integer_(graph.size()),
        is_wanted_(graph.size()),
        made_(graph.size()) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      for (const NodeId operand : graph[id].operands) readers_[operand] = id;
    }
    for (NodeId id = 0; id < graph.size(); ++id) visit(id);
    for (NodeId id = graph.size(); id-- > 0;) {
      if (is_plain_view(graph[id].op) && is_wanted_[id]) is_wanted_[graph[id].operands[0]] = true;
    }
  }

  std::optional<Value> operator()(const Rewriting& at) {
    Value result = compute(at);
    if (is_rounded(at.id) && (is_wanted_[at.id] || !is_plain_view(at.node.op))) result = on_grid(result, grid(at.id));
    return made_[at.id] = result;
  }

 private:
  bool is_rounded(NodeId id) const { return leaders_[id] >= 0; }

  // Values that share a grid have one leader, which holds their range.
  NodeId leader(NodeId id) {
    while (leaders_[id] != id) id = leaders_[id] = leaders_[leaders_[id]];
    return id;
  }

  Grid grid(NodeId id) { return grid_over(ranges_.at(leader(id))); }

  std::optional<NodeId> only_reader(NodeId id) const { return uses_[id] == 1 ? readers_[id] : std::nullopt; }

  // Rounds the result, or that of the clamp which follows.
  void round_from(NodeId id) {
    if (const std::optional<NodeId> next = only_reader(id); next && graph_[*next].op == Op::Clamp) id = *next;
    if (!graph_[id].attributes.has(kRange)) return;
    std::vector<double>& range = ranges_[leaders_[id] = id] = graph_[id].attributes.reals(kRange);
    const std::optional<NodeId> next = only_reader(id);
    if (next && !range.empty()) range[0] = std::max(range[0], flat_below(graph_[*next].op));
  }

  void round_as_sigmoid(NodeId id) { ranges_[leaders_[id] = id] = {0, 255 * kSigmoidGrid.scale}; }

  void share(NodeId id, NodeId operand) {
    const NodeId theirs = leader(operand);
    if (!is_rounded(id)) leaders_[id] = theirs;
    const NodeId ours = leader(id);
    std::vector<double>& range = ranges_.at(ours);
    range = {std::min(range.at(0), ranges_.at(theirs).at(0)), std::max(range.at(1), ranges_.at(theirs).at(1))};
    leaders_[theirs] = ours;
  }

  std::optional<Weights> weights_of(const Node& layer) const {
    const Node* node = &graph_[layer.operands[1]];
    if (layer.op == Op::MatMul) {
      if (node->op != Op::Permute || node->type.rank() != 2) return std::nullopt;
      node = &graph_[node->operands[0]];
    } else if (node->op == Op::Constant) {
      const Tensor& values = node->attributes.tensor("value");
      return values.size() > 0 && all_finite(values) ? std::optional(Weights{values}) : std::nullopt;
    }
    if (node->op != Op::Dequantize || node->operands.size() != 2 || format_in(node->attributes) != Format::Int8)
      return std::nullopt;
    const Weights weights{tensor_at(graph_, node->operands[0]),
                          channel_constant(graph_, node->operands[1], node->type, 0)};
    const bool fits = weights.numbers.defined() && !weights.scales.empty() && weights.depth() <= kMaxIntegerDepth;
    return fits ? std::optional(weights) : std::nullopt;
  }

  void visit_layer(NodeId id) {
    const Node& node = graph_[id];
    const bool is_conv = node.op == Op::Conv;
    const std::optional<Weights> weights = weights_of(node);
    if (!(is_conv ? results_.convolutions : results_.products) || !weights || !node.attributes.has(kRange)) return;
    const int axis = is_conv ? 1 : node.type.rank() - 1;
    IntegerLayer layer{*weights, node.operands[0]};
    const Node& input = graph_[node.operands[0]];
    if (input.op == Op::Dequantize && graph_[input.operands[0]].op == Op::Quantize) {
      const Node& rounding = graph_[input.operands[0]];
      const Tensor scale = tensor_at(graph_, rounding.operands[1]);
      if (!scale.defined() || scale.size() != 1) return;
      layer.source = rounding.operands[0];
      const Node& source = graph_[layer.source];
      if (is_conv && source.op == Op::Mul && elements_of<float>(scale)[0] == 1 && is_rounded(source.operands[0])) {
        layer.factors = channel_constant(graph_, source.operands[1], graph_[source.operands[0]].type, axis);
        if (!layer.factors.empty()) layer.source = source.operands[0];
      }
    } else if (node.attributes.has(kInputRange)) {
      layer.input_grid = grid_over(node.attributes.reals(kInputRange));
    } else {
      return;
    }
    const std::optional<NodeId> next = only_reader(id);
    if (next && graph_[*next].op == Op::Add && graph_[*next].type == node.type) {
      layer.bias = channel_constant(graph_, graph_[*next].operands[1], node.type, axis);
      if (!layer.bias.empty()) layer.biased = next;
    }
    is_wanted_[layer.source] = true;
    round_from(layer.biased.value_or(id));
    layers_[id] = std::move(layer);
  }

  void visit(NodeId id) {
    const Node& node = graph_[id];
    if (node.type.dtype != DType::Float32 || node.operands.empty() || is_rounded(id)) return;
    if (node.op == Op::Conv || node.op == Op::MatMul) return visit_layer(id);
    const std::vector<NodeId> operands =
        is_image_mean(graph_, node) ? graph_[node.operands[0]].operands : node.operands;
    // A gate's range is known even where its layers are not static.
    for (size_t side = 0; node.op == Op::Mul && side < 2; ++side) {
      const NodeId gate = operands[side];
      if (graph_[gate].op == Op::Sigmoid && uses_[gate] == 1 && is_rounded(operands[1 - side])) round_as_sigmoid(gate);
    }
    if (!std::ranges::all_of(operands, [&](NodeId operand) { return is_rounded(operand); })) return;
    if (is_plain_view(node.op)) return share(id, operands[0]);
    if (node.op == Op::MaxPool || node.op == Op::Concat || node.op == Op::Clamp) {
      for (const NodeId operand : operands) share(id, operand);
    } else if (node.op == Op::Sigmoid) {
      round_as_sigmoid(id);
    } else if (node.op == Op::Add || node.op == Op::Mul || node.op == Op::AvgPool || node.op == Op::Silu ||
               is_image_mean(graph_, node)) {
      round_from(id);
    } else {
      return;
    }
    is_integer_[id] = true;
    for (const NodeId operand : operands) is_wanted_[operand] = true;
  }

  Value integer_layer(const Rewriting& at, IntegerLayer& layer, const Attributes& attributes) {
    Value x = at.operands[0];
    if (is_rounded(layer.source)) {
      x = made_[layer.source];
    } else if (layer.input_grid) {
      x = on_grid(x, *layer.input_grid);
    }
    const auto input_scale = static_cast<float>(uniform_value(x.operand(1)).value_or(1));
    Weights& weights = layer.weights;
    if (weights.scales.empty() || !layer.factors.empty())
      weights.round_again(layer.factors, attributes.integer("groups"));
    weights.make_room_for(layer.bias, input_scale);
    if (layer.biased) {
      for (size_t i = 0; i < layer.bias.size(); ++i) {
        const double step = input_scale * weights.scales[i];
        layer.bias[i] = static_cast<float>(std::round(layer.bias[i] / step) * step);
      }
      const Sizes shape = tensor_at(graph_, graph_[*layer.biased].operands[1]).shape();
      biases_[*layer.biased] = tensor_of(DType::Float32, shape, layer.bias);
    }
    Sizes one_each(weights.numbers.rank(), 1);
    one_each[0] = weights.outputs();
    const Value values = dequantize(constant(at.graph, weights.numbers), Format::Int8,
                                    constant(at.graph, tensor_of(DType::Float32, one_each, weights.scales)));
    return at.graph.add(at.node.op, {x, at.node.op == Op::Conv ? values : transpose(values)},
                        with_products(attributes, Format::Int8));
  }

  Value compute(const Rewriting& at) {
    const Attributes attributes = at.node.attributes.without(kRange).without(kInputRange);
    if (const auto layer = layers_.find(at.id); layer != layers_.end())
      return integer_layer(at, layer->second, attributes);
    if (const auto bias = biases_.find(at.id); bias != biases_.end())
      return at.operands[0] + constant(at.graph, bias->second);
    if (at.node.op == Op::Silu && is_integer_[at.id] && is_rounded(at.id))
      return at.operands[0] * on_grid(sigmoid(at.operands[0]), kSigmoidGrid);
    return at.graph.add(at.node.op, at.operands, attributes);
  }

  const Graph& graph_;
  IntegerResults results_;
  /// The last of each node's.
  std::vector<std::optional<NodeId>> readers_;
  std::vector<int> uses_;
  std::vector<NodeId> leaders_;
  std::map<NodeId, std::vector<double>> ranges_;
  std::vector<bool> is_integer_;
  /// Whether an integer operator reads it.
  std::vector<bool> is_wanted_;
  std::map<NodeId, IntegerLayer> layers_;
  std::map<NodeId, Tensor> biases_;
  std::vector<Value> made_;
};

bool has_range(const Node& node) { return node.attributes.has(kRange); }

}  // namespace

Value rounded_to_uint8(Value x, float scale, int64_t zero_point) {
  const Value step = scalar(x.graph(), DType::Float32, scale);
  const Value zero = scalar(x.graph(), DType::UInt8, static_cast<double>(zero_point));
  return dequantize(quantize(x, Format::UInt8, step, zero), Format::UInt8, step, zero);
}

std::vector<bool> needs_range(const Graph& graph) {
  std::vector<bool> may_round(graph.size());
  std::vector<bool> needs(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.type.dtype != DType::Float32 || product(node.type.shape) == 0) continue;
    const auto follows = [&](size_t operand) -> bool { return may_round[node.operands[operand]]; };
    switch (node.op) {
      case Op::Conv: needs[id] = true; break;
      case Op::MatMul: needs[id] = graph[node.operands[1]].type.rank() == 2; break;
      case Op::Add: needs[id] = follows(0) && (follows(1) || graph[node.operands[1]].op == Op::Constant); break;
      case Op::Mul: needs[id] = follows(0) && follows(1); break;
      case Op::Div: needs[id] = is_image_mean(graph, node) && may_round[graph[node.operands[0]].operands[0]]; break;
      case Op::Clamp:
      case Op::Silu:
      case Op::AvgPool: needs[id] = follows(0); break;
      default: break;
    }
    const bool passes_on = is_plain_view(node.op) || node.op == Op::MaxPool || node.op == Op::Concat;
    may_round[id] = needs[id] || node.op == Op::Sigmoid || (passes_on && follows(0));
  }
  return needs;
}

bool has_ranges(const Module& module) {
  return std::ranges::any_of(module.methods,
                             [](const Method& method) { return std::ranges::any_of(method.graph.nodes(), has_range); });
}

Graph round_results(const Graph& graph, IntegerResults results) {
  if (std::ranges::none_of(graph.nodes(), has_range)) return graph;
  return merge_duplicates(remove_dead_nodes(rewrite(graph, Rounder(graph, results))));
}

}  // namespace kiln
