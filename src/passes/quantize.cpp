#include "passes/quantize.h"

#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "core/integers.h"
#include "core/interrupt.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/branches.h"
#include "passes/input_scales.h"
#include "passes/integer_regions.h"

namespace kiln {
namespace {

struct Quantized {
  Format format;
  Tensor weights;
  Tensor scales;
  Tensor factors;
  int64_t zero_point = 0;
};

// What is known of one weight's layers.
struct Uses {
  int count = 0;
  bool is_multiplied = false;
  /// Any other table that is only looked up may be a mask, or hold angles or whole numbers.
  bool is_embedding = false;
  const ChannelRanges* ranges = nullptr;
  /// Of the norm before one of them, if there is one.
  Tensor gain;
  /// Calibration starts from one state, and so says nothing of a layer that reads a later one.
  bool follows_state = false;
};

Tensor gain_before(const Graph& graph, const Node& layer, int64_t inputs) {
  const Node* node = &graph[layer.operands[0]];
  while (node->op == Op::Reshape || node->op == Op::Slice || node->op == Op::Cast) node = &graph[node->operands[0]];
  if (layer.op != Op::MatMul || (node->op != Op::Mul && node->op != Op::LayerNorm)) return {};
  for (const NodeId id : node->operands) {
    const Shape& shape = graph[id].type.shape;
    if (graph[id].op != Op::Constant || shape.empty() || shape.back() != inputs || product(shape) != inputs) continue;
    if (const Tensor& gain = graph[id].attributes.tensor("value"); all_finite(gain)) return gain;
  }
  return {};
}

// With no calibration, a norm's gain is the best guess at the size of each input.
std::vector<float> mean_squares_of(const Uses& uses, int64_t inputs) {
  if (uses.ranges != nullptr) return uses.ranges->mean_square;
  std::vector<float> squares = uses.gain.defined() ? elements_of<float>(uses.gain) : std::vector<float>(inputs, 1);
  for (float& each : squares) each = std::min(each * each, 1e30F);
  return squares;
}

class Narrower {
 public:
  Narrower(const LayerWeights& weights, const ThreadPool& pool) : weights_(weights), pool_(pool) {}

  // Weights that do not divide into the format's groups get a scale for each channel, and the 8 bits that those need.
  Quantized to(Format format, const Uses& uses) const {
    const FormatInfo row = info(format);
    if (!row.is_integer()) return to_floats(format);
    const bool is_matrix = weights_.stored.rank() == 2 || weights_.is_stack;
    if (row.group_size > 0 && is_matrix && weights_.depth() % row.group_size == 0) return to_groups(row, uses);
    // Fixed scales go into the weights, so each use would need its own copy.
    const bool may_fix =
        row.group_size == 0 && uses.ranges != nullptr && uses.count == 1 && !uses.follows_state && !weights_.is_stack;
    return to_int8(may_fix ? choose_input_scales(weights_, *uses.ranges) : std::nullopt, uses);
  }

 private:
  // Calls `body(output, weights)`. Only a row at a time is ever float32.
  template <class Body>
  void each_output(const Body& body) const {
    constexpr int64_t kTaskWeights = int64_t{1} << 18;
    const int64_t rows = divide_up(kTaskWeights, weights_.depth());
    const int64_t round = 4 * rows * pool_.threads();
    for (int64_t first = 0; first < weights_.outputs(); first += round) {
      stop_if_asked();
      const int64_t end = std::min(first + round, weights_.outputs());
      pool_.run(divide_up(end - first, rows), [&](int64_t task, int) {
        std::vector<float> row(weights_.depth());
        for (int64_t output = first + task * rows; output < std::min(first + (task + 1) * rows, end); ++output) {
          weights_.read(output, row.data());
          body(output, std::span(row));
        }
      });
    }
  }

  // With the depth's last axis this many times shorter.
  Tensor shorter(DType dtype, int64_t times) const {
    Sizes shape = weights_.shape();
    shape.back() /= times;
    return Tensor::empty(dtype, shape);
  }

  Quantized to_floats(Format format) const {
    const Tensor narrow = shorter(info(format).dtype, 1);
    each_output([&](int64_t output, std::span<float> row) {
      encode(format, row.data(), std::ssize(row), narrow.bytes(), output * std::ssize(row));
    });
    return {format, narrow};
  }

  Quantized to_groups(const FormatInfo& format, const Uses& uses) const {
    const int64_t size = format.group_size;
    const Quantized result{format.format, shorter(format.dtype, format.per_element()),
                           shorter(info(format.scale_format).dtype, size)};
    const std::vector<float> importance = importance_of(mean_squares_of(uses, weights_.depth()));
    each_output([&](int64_t output, std::span<float> row) {
      for (int64_t first = 0; first < std::ssize(row); first += size) {
        const float scale = round_group(row.subspan(first, size), &importance[first], format);
        encode(format.scale_format, &scale, 1, result.scales.bytes(), (output * std::ssize(row) + first) / size);
      }
      encode(format.format, row.data(), std::ssize(row), result.weights.bytes(), output * std::ssize(row));
    });
    return result;
  }

  Quantized to_int8(const std::optional<InputScales>& fixed, const Uses& uses) const {
    Sizes one_each = weights_.shape();
    std::fill(one_each.begin() + (weights_.is_stack ? 2 : 1), one_each.end(), 1);
    Quantized result{Format::Int8, shorter(DType::Int8, 1), Tensor::empty(DType::Float32, one_each)};
    const InputScales input_scales =
        fixed.value_or(InputScales{std::vector<float>(weights_.groups * weights_.inputs(), 1)});
    std::vector<Signal> signals(input_scales.by_channel.size());
    for (int64_t i = 0; fixed && i < std::ssize(signals); ++i) signals[i] = signal_of(*uses.ranges, input_scales, i);
    if (fixed) {
      result.zero_point = input_scales.zero_point;
      result.factors = Tensor::empty(DType::Float32, {std::ssize(input_scales.by_channel)});
      std::ranges::transform(input_scales.by_channel, result.factors.data<float>(),
                             [](float step) { return 1 / step; });
    }
    each_output([&](int64_t output, std::span<float> row) {
      const int64_t first = weights_.first_channel(output);
      result.scales.data<float>()[output] =
          scale_to_bytes(row, std::span(input_scales.by_channel).subspan(first, weights_.inputs()), uses.is_multiplied);
      round_to_cancel(row, std::span(signals).subspan(first, weights_.inputs()),
                      result.weights.data<int8_t>() + output * std::ssize(row));
    });
    return result;
  }

  const LayerWeights& weights_;
  const ThreadPool& pool_;
};

std::vector<bool> readers_of_state(const Graph& graph) {
  std::vector<bool> follows(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    follows[id] = graph[id].op == Op::State ||
                  std::ranges::any_of(graph[id].operands, [&](NodeId operand) -> bool { return follows[operand]; });
  }
  return follows;
}

// With the ranges that can be trusted. A layer that is kept wider has none. Nor then do the convolutions that
// the engine keeps in float32, since no budget could widen them.
Graph with_ranges(const Graph& graph, const Calibration& calibration, const WiderWeights& wider) {
  const std::vector<bool> follows_state = readers_of_state(graph);
  const std::vector<bool> needed = needs_range(graph);
  const auto seen = [&](NodeId id) -> const ValueRange* {
    const auto found = calibration.values.find(id);
    const bool is_known = found != calibration.values.end() && std::isfinite(found->second.most - found->second.least);
    return is_known && !follows_state[id] ? &found->second : nullptr;
  };
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    const ValueRange* range = needed[at.id] ? seen(at.id) : nullptr;
    const std::optional<LayerWeights> weights = layer_weights_of(graph, at.node);
    const bool is_wider = weights ? wider.contains(weights->key()) : at.node.op == Op::Conv && !wider.empty();
    if (range == nullptr || at.node.attributes.flag("exact") || is_wider) return std::nullopt;
    Attributes attributes = at.node.attributes.with(kRange, std::vector{range->least, range->most});
    const ValueRange* input = at.node.op == Op::Conv ? seen(at.node.operands[0]) : nullptr;
    if (input != nullptr && input->count >= kLeastSamples * static_cast<double>(at.operands[0].size(1).bounds().max))
      attributes = attributes.with(kInputRange, std::vector{input->least, input->most});
    return at.graph.add(at.node.op, at.operands, attributes);
  });
}

bool fits_in(const LayerWeights& weights, Format format) {
  if (info(format).is_integer()) return all_finite(weights.stored);
  if (format != Format::Float16) return true;
  constexpr float kLargestFloat16 = 65504;
  std::vector<float> row(weights.depth());
  for (int64_t output = 0; output < weights.outputs(); ++output) {
    weights.read(output, row.data());
    if (std::ranges::any_of(row, [](float weight) { return std::fabs(weight) > kLargestFloat16; })) return false;
  }
  return true;
}

class Quantizer {
 public:
  Quantizer(const Module& module, Format format, const Calibration& calibration, const ThreadPool& pool,
            const WiderWeights& wider)
      : format_(format), pool_(pool), wider_(wider) {
    for (size_t method = 0; method < module.methods.size(); ++method)
      note_uses(module.methods[method].graph, method == calibration.method ? &calibration : nullptr);
  }

  int64_t changed() const { return changed_; }

  Graph narrowed(const Graph& graph) {
    const Graph outer = remove_dead_nodes(rewrite(graph, [&](const Rewriting& at) { return replace(graph, at); }));
    return rewrite_branches(outer, [&](const Graph& side) { return narrowed(side); });
  }

 private:
  void note_uses(const Graph& graph, const Calibration* calibration) {
    const std::vector<bool> follows_state = readers_of_state(graph);
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      const std::optional<LayerWeights> weights = layer_weights_of(graph, node);
      if (!weights) continue;
      Uses& uses = uses_[weights->key()];
      ++uses.count;
      uses.is_multiplied |= node.op != Op::Take;
      uses.is_embedding |= node.attributes.flag("embedding");
      if (!uses.gain.defined()) uses.gain = gain_before(graph, node, weights->inputs());
      uses.follows_state |= follows_state[id];
      if (calibration != nullptr && calibration->layers.contains(id)) uses.ranges = &calibration->layers.at(id);
    }
    for (const Subgraph& side : sides_of_branches(graph)) note_uses(*side, nullptr);
  }

  std::optional<Value> replace(const Graph& graph, const Rewriting& at) {
    const std::optional<LayerWeights> weights = layer_weights_of(graph, at.node);
    const auto own = weights ? wider_.find(weights->key()) : wider_.end();
    const Format format = own == wider_.end() ? format_ : own->second;
    const Attributes attributes = with_products(at.node.attributes, info(format).activations);
    if (at.node.op == Op::Attention && at.node.type.dtype == DType::Float32)
      return at.graph.add(at.node.op, at.operands, attributes);
    if (!weights || format == Format::Float32 || weights->stored.dtype() == info(format).dtype) return std::nullopt;
    const Quantized& narrow = quantized(*weights, format);
    if (!narrow.weights.defined()) return std::nullopt;
    ++changed_;
    Value x = at.operands[0];
    std::optional<Value> scales;
    if (narrow.scales.defined()) scales = constant(at.graph, narrow.scales);
    if (narrow.factors.defined())
      std::tie(x, scales) = rounded_to_bytes(x, narrow.factors, at.node.op == Op::Conv ? 1 : x.rank() - 1,
                                             narrow.zero_point, narrow.scales);
    Value values = dequantize(constant(at.graph, narrow.weights), narrow.format, scales);
    if (weights->is_stack) {
      const Value choice = weights->is_transposed ? at.operands[1] : at.operands[1].operand(0);
      values = take(values, choice.operand(1), 0);
    }
    if (at.node.op == Op::Take) return take(values, at.operands[1], 0);
    return at.graph.add(at.node.op, {x, at.node.op == Op::MatMul ? transpose(values) : values}, attributes);
  }

  // Weights that the format cannot hold stay as they are.
  const Quantized& quantized(const LayerWeights& weights, Format format) {
    const auto [entry, is_new] = done_.try_emplace(weights.key());
    if (is_new) entry->second.first = weights;
    const Uses& uses = uses_.at(weights.key());
    if (is_new && (uses.is_multiplied || uses.is_embedding) && fits_in(weights, format))
      entry->second.second = Narrower(weights, pool_).to(format, uses);
    return entry->second.second;
  }

  Format format_;
  const ThreadPool& pool_;
  const WiderWeights& wider_;
  int64_t changed_ = 0;
  std::map<LayerWeights::Key, Uses> uses_;
  // Each entry keeps its original alive, so that the address stays its own.
  std::map<LayerWeights::Key, std::pair<LayerWeights, Quantized>> done_;
};

}  // namespace

int64_t quantize(Module& module, Format format, const Calibration& calibration, const ThreadPool& pool,
                 const WiderWeights& wider) {
  Quantizer quantizer(module, format, calibration, pool, wider);
  if (format == Format::Int8 && !calibration.values.empty()) {
    Graph& graph = module.methods[calibration.method].graph;
    graph = with_ranges(graph, calibration, wider);
  }
  for (Method& method : module.methods) method.graph = quantizer.narrowed(method.graph);
  return quantizer.changed();
}

}  // namespace kiln
