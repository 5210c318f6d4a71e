#include "passes/quantize.h"

#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "core/interrupt.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/rounding.h"

namespace kiln {
namespace {

// A shallower product gains nothing, and is often geometry that needs its precision, such as rotary angles.
constexpr int64_t kMinDepth = 16;
// The kernel for groups this narrow is in floats.
constexpr int64_t kMaxFloatGroup = 16;

// A layer's weights, seen as [outputs, inputs, taps].
struct Weights {
  Tensor stored;
  /// Whether they are stored as [inputs, outputs].
  bool is_transposed = false;
  int64_t groups = 1;

  WeightKey key() const { return {stored.bytes(), is_transposed}; }
  int64_t outputs() const { return stored.shape()[is_transposed ? 1 : 0]; }
  int64_t inputs() const { return stored.shape()[is_transposed ? 0 : 1]; }
  int64_t depth() const { return stored.size() / outputs(); }
  int64_t first_channel(int64_t output) const { return output / (outputs() / groups) * inputs(); }

  Tensor by_outputs() const {
    if (!is_transposed) return stored;
    return Tensor::gather(stored.dtype(), {outputs(), inputs()}, {1, outputs()}, stored.bytes());
  }

  /// Calls `body(index, input channel)` for each weight of one output.
  template <class Body>
  void each_of(int64_t output, Body body) const {
    const int64_t taps = depth() / inputs();
    const int64_t first = first_channel(output);
    for (int64_t input = 0, index = output * depth(); input < inputs(); ++input) {
      for (int64_t tap = 0; tap < taps; ++tap) body(index++, first + input);
    }
  }
};

std::optional<Weights> weights_of(const Graph& graph, const Node& node) {
  if (node.type.dtype != DType::Float32 || (node.op != Op::MatMul && node.op != Op::Conv && node.op != Op::Take))
    return std::nullopt;
  const Node* source = &graph[node.operands[node.op == Op::Take ? 0 : 1]];
  const bool is_turned =
      node.op == Op::MatMul && source->op == Op::Permute && source->attributes.integers("order") == Sizes{1, 0};
  if (is_turned) source = &graph[source->operands[0]];
  if (source->op != Op::Constant || (node.op != Op::Conv && source->type.rank() != 2)) return std::nullopt;
  if (node.op == Op::Take && node.attributes.integer("axis") != 0) return std::nullopt;
  const Weights weights{source->attributes.tensor("value"), node.op == Op::MatMul && !is_turned,
                        node.op == Op::Conv ? node.attributes.integer("groups") : 1};
  const bool gains = weights.stored.size() > 0 && weights.depth() >= kMinDepth &&
                     (weights.groups == 1 || weights.inputs() > kMaxFloatGroup);
  return gains ? std::optional(weights) : std::nullopt;
}

struct Quantized {
  Format format;
  Tensor weights;
  Tensor scales;
  Tensor factors;
  int64_t zero_point = 0;
};

// The size of one unit of each input channel once it is rounded, which its weights then absorb.
struct Steps {
  std::vector<float> sizes;
  int64_t zero_point = 0;
};

// With `smoothing`, a channel with outliers gets a longer step and so larger weights, and the two share the loss (Xiao
// and others, "SmoothQuant", 2023).
Steps steps_for(const ChannelRanges& ranges, float smoothing) {
  const size_t channels = ranges.least.size();
  std::vector<float> reaches(channels);
  for (size_t i = 0; i < channels; ++i) reaches[i] = std::max(-ranges.least[i], ranges.most[i]);
  // A channel that happened to be quiet in calibration must still have room.
  std::vector<float> sorted = reaches;
  std::ranges::sort(sorted);
  const float quietest = std::max({sorted[channels / 2], sorted.back() / 1024, 1e-12F});

  Steps steps{std::vector<float>(channels)};
  float low = 0;
  float high = 0;
  for (size_t i = 0; i < channels; ++i) {
    steps.sizes[i] = std::pow(std::max(reaches[i], quietest), smoothing);
    low = std::min(low, ranges.least[i] / steps.sizes[i]);
    high = std::max(high, ranges.most[i] / steps.sizes[i]);
  }
  const float unit = std::max(high - low, 1e-12F) / 255;
  steps.zero_point = -std::lround(low / unit);
  for (float& size : steps.sizes) size *= unit;
  return steps;
}

Signal signal_of(const ChannelRanges& ranges, const Steps& steps, int64_t channel) {
  const float mean = ranges.mean[channel] / steps.sizes[channel];
  return {mean,
          std::max(ranges.mean_square[channel] / steps.sizes[channel] / steps.sizes[channel] - mean * mean, 0.0F)};
}

// The results' squared error, up to a factor, if the inputs' and the weights' roundings are independent noise.
double expected_error(const Weights& weights, const float* values, const ChannelRanges& ranges, const Steps& steps) {
  std::vector<float> variances(steps.sizes.size());
  for (int64_t i = 0; i < std::ssize(variances); ++i) variances[i] = signal_of(ranges, steps, i).variance;
  double error = 0;
  for (int64_t output = 0; output < weights.outputs(); ++output) {
    float largest = 0;
    double variance = 0;
    weights.each_of(output, [&](int64_t i, int64_t channel) {
      const float weight = values[i] * steps.sizes[channel];
      largest = std::max(largest, std::fabs(weight));
      error += weight * weight;
      variance += variances[channel];
    });
    error += variance * (largest / 127) * (largest / 127);
  }
  return error;
}

Steps choose_steps(const Weights& weights, const float* values, const ChannelRanges& ranges) {
  // Smoothing leaves less room for what calibration did not see, so more of it must clearly pay.
  constexpr double kLeastGain = 1.5;
  Steps best = steps_for(ranges, 0);
  // After a ReLU or a GELU a channel is mostly silent, and what it reached in calibration says little.
  constexpr int64_t kMostStepsBelowZero = 16;
  if (best.zero_point <= kMostStepsBelowZero) return best;
  double best_error = expected_error(weights, values, ranges, best);
  for (float smoothing : {0.5F, 0.75F}) {
    Steps steps = steps_for(ranges, smoothing);
    const double error = expected_error(weights, values, ranges, steps);
    if (!(error * kLeastGain < best_error)) break;
    best = std::move(steps);
    best_error = error;
  }
  return best;
}

// Whether a few huge values, such as a transformer keeps in some tokens, leave the usual channel only a few steps.
bool is_too_coarse(const ChannelRanges& ranges, const Steps& steps) {
  constexpr float kLeastDeviation = 2;
  int64_t varying = 0;
  int64_t coarse = 0;
  for (int64_t i = 0; i < std::ssize(steps.sizes); ++i) {
    if (ranges.least[i] == ranges.most[i]) continue;
    ++varying;
    coarse += signal_of(ranges, steps, i).variance < kLeastDeviation * kLeastDeviation ? 1 : 0;
  }
  return 2 * coarse > varying;
}

Quantized to_floats(const Weights& weights, Format format) {
  const Tensor wide = weights.by_outputs();
  const Tensor narrow = Tensor::empty(info(format).dtype, wide.shape());
  encode(format, wide.data<float>(), wide.size(), narrow.bytes(), 0);
  return {format, narrow};
}

Quantized to_groups(const Weights& weights, const FormatInfo& format) {
  const Tensor wide = weights.by_outputs();
  const Quantized result{
      format.format, Tensor::empty(format.dtype, {weights.outputs(), weights.depth() / format.per_element()}),
      Tensor::empty(info(format.scale_format).dtype, {weights.outputs(), weights.depth() / format.group_size})};
  std::vector<float> group(format.group_size);
  for (int64_t first = 0; first < wide.size(); first += format.group_size) {
    if (first % weights.depth() == 0) stop_if_asked();
    std::copy_n(wide.data<float>() + first, group.size(), group.begin());
    const float scale = round_group(group, format);
    encode(format.format, group.data(), format.group_size, result.weights.bytes(), first);
    encode(format.scale_format, &scale, 1, result.scales.bytes(), first / format.group_size);
  }
  return result;
}

Quantized to_int8(const Weights& weights, const ChannelRanges* ranges) {
  const Tensor wide = weights.by_outputs();
  const float* values = wide.data<float>();
  Sizes one_each(wide.rank(), 1);
  one_each[0] = weights.outputs();
  Quantized result{Format::Int8, Tensor::empty(DType::Int8, wide.shape()), Tensor::empty(DType::Float32, one_each)};
  Steps steps{std::vector<float>(weights.groups * weights.inputs(), 1)};
  std::vector<Signal> signals(steps.sizes.size());
  if (ranges != nullptr) {
    steps = choose_steps(weights, values, *ranges);
    if (is_too_coarse(*ranges, steps)) return to_int8(weights, nullptr);
    for (int64_t i = 0; i < std::ssize(signals); ++i) signals[i] = signal_of(*ranges, steps, i);
    result.zero_point = steps.zero_point;
    result.factors = Tensor::empty(DType::Float32, {std::ssize(steps.sizes)});
    std::ranges::transform(steps.sizes, result.factors.data<float>(), [](float step) { return 1 / step; });
  }
  const int64_t depth = weights.depth();
  std::vector<float> exact(depth);
  for (int64_t output = 0; output < weights.outputs(); ++output) {
    stop_if_asked();
    double largest = 0;
    const auto value = [&](int64_t i, int64_t channel) {
      return static_cast<double>(values[i]) * steps.sizes[channel];
    };
    weights.each_of(output,
                    [&](int64_t i, int64_t channel) { largest = std::max(largest, std::fabs(value(i, channel))); });
    result.scales.data<float>()[output] = static_cast<float>(largest / 127);
    const double factor = largest > 0 ? 127 / largest : 0;
    weights.each_of(output, [&](int64_t i, int64_t channel) {
      exact[i - output * depth] = static_cast<float>(value(i, channel) * factor);
    });
    round_to_cancel(exact, std::span(signals).subspan(weights.first_channel(output), weights.inputs()),
                    result.weights.data<int8_t>() + output * depth);
  }
  return result;
}

// Weights that do not divide into the format's groups get a scale for each channel, and the 8 bits that those need.
Quantized narrowed(const Weights& weights, Format format, const ChannelRanges* ranges) {
  const FormatInfo row = info(format);
  if (!row.is_integer()) return to_floats(weights, format);
  const bool has_groups = row.group_size > 0 && weights.stored.rank() == 2 && weights.depth() % row.group_size == 0;
  return has_groups ? to_groups(weights, row) : to_int8(weights, ranges);
}

class Quantizer {
 public:
  Quantizer(Format format, const Calibration& calibration) : format_(format), calibration_(calibration) {}

  int64_t changed() const { return changed_; }

  std::optional<Value> replace(const Graph& graph, const Rewriting& at) {
    const std::optional<Weights> weights = weights_of(graph, at.node);
    if (!weights || (info(format_).is_integer() && !all_finite(weights->stored))) return std::nullopt;
    const Quantized& narrow = quantized(*weights, at.node.op == Op::Take ? nullptr : ranges_of(*weights));
    ++changed_;
    Value x = at.operands[0];
    std::optional<Value> scales;
    if (narrow.scales.defined()) scales = constant(at.graph, narrow.scales);
    if (narrow.factors.defined())
      std::tie(x, scales) = rounded_to_bytes(x, narrow.factors, at.node.op == Op::Conv ? 1 : x.rank() - 1,
                                             narrow.zero_point, narrow.scales);
    const Value values = dequantize(constant(at.graph, narrow.weights), narrow.format, scales);
    if (at.node.op == Op::Take) return take(values, at.operands[1], 0);
    return at.graph.add(at.node.op, {x, at.node.op == Op::MatMul ? transpose(values) : values}, at.node.attributes);
  }

 private:
  const ChannelRanges* ranges_of(const Weights& weights) const {
    const auto found = calibration_.find(weights.key());
    const bool fits = found != calibration_.end() && weights.depth() <= kMaxIntegerDepth &&
                      std::ssize(found->second.least) == weights.groups * weights.inputs();
    return fits ? &found->second : nullptr;
  }

  const Quantized& quantized(const Weights& weights, const ChannelRanges* ranges) {
    const auto [entry, is_new] = done_.try_emplace({weights.key(), weights.stored.shape(), ranges});
    if (is_new) entry->second = {weights.stored, narrowed(weights, format_, ranges)};
    return entry->second.second;
  }

  Format format_;
  const Calibration& calibration_;
  int64_t changed_ = 0;
  // Each entry keeps its original alive, so that the address stays its own.
  std::map<std::tuple<WeightKey, Sizes, const ChannelRanges*>, std::pair<Tensor, Quantized>> done_;
};

}  // namespace

void ChannelRanges::merge(const ChannelRanges& other) {
  if (other.least.size() != least.size()) return;
  calls += other.calls;
  const float share = static_cast<float>(other.calls) / static_cast<float>(calls);
  for (size_t i = 0; i < least.size(); ++i) {
    least[i] = std::min(least[i], other.least[i]);
    most[i] = std::max(most[i], other.most[i]);
    mean[i] = std::lerp(mean[i], other.mean[i], share);
    mean_square[i] = std::lerp(mean_square[i], other.mean_square[i], share);
  }
}

RangeProbe probe_ranges(const Graph& graph) {
  RangeProbe probe;
  std::vector<NodeId> outputs;
  // The rows follow their layer, so that the layer's input need not be kept.
  probe.graph = rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    const std::optional<Weights> weights = weights_of(graph, at.node);
    if (!weights || at.node.op == Op::Take) return std::nullopt;
    const Value x = at.operands[0];
    Sizes axes = axis_range(0, x.rank());
    std::erase(axes, at.node.op == Op::Conv ? 1 : x.rank() - 1);
    for (Op extreme : {Op::Min, Op::Max}) outputs.push_back(flatten(reduce(extreme, x, axes)).id());
    for (const Value& power : {x, x * x}) outputs.push_back(flatten(mean(power, axes)).id());
    probe.keys.push_back(weights->key());
    return std::nullopt;
  });
  probe.graph.outputs = std::move(outputs);
  probe.graph.state_writes.clear();
  probe.graph.input_writes.clear();
  return probe;
}

int64_t quantize(Module& module, Format format, const Calibration& calibration) {
  Quantizer quantizer(format, calibration);
  for (Method& method : module.methods) {
    method.graph = remove_dead_nodes(
        rewrite(method.graph, [&](const Rewriting& at) { return quantizer.replace(method.graph, at); }));
  }
  return quantizer.changed();
}

}  // namespace kiln
