#include "passes/calibration.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/elements.h"
#include "core/window.h"
#include "ir/builder.h"
#include "ir/control.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/integer_regions.h"

namespace kiln {
namespace {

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

// The results' squared error, up to a factor, if the inputs' and the weights' roundings are independent noise.
double expected_error(const LayerWeights& weights, const ChannelRanges& ranges, const Steps& steps) {
  std::vector<float> variances(steps.sizes.size());
  for (int64_t i = 0; i < std::ssize(variances); ++i) variances[i] = signal_of(ranges, steps, i).variance;
  std::vector<float> row(weights.depth());
  const int64_t taps = weights.taps();
  double error = 0;
  for (int64_t output = 0; output < weights.outputs(); ++output) {
    weights.read(output, row.data());
    float largest = 0;
    double variance = 0;
    for (int64_t i = 0, channel = weights.first_channel(output); i < std::ssize(row); ++channel) {
      for (const int64_t end = i + taps; i < end; ++i) {
        const float weight = row[i] * steps.sizes[channel];
        largest = std::max(largest, std::fabs(weight));
        error += weight * weight;
        variance += variances[channel];
      }
    }
    error += variance * (largest / 127) * (largest / 127);
  }
  return error;
}

Steps best_steps(const LayerWeights& weights, const ChannelRanges& ranges) {
  // Smoothing leaves less room for what calibration did not see, so more of it must clearly pay.
  constexpr double kLeastGain = 1.5;
  Steps best = steps_for(ranges, 0);
  // After a ReLU or a GELU a channel is mostly silent, and what it reached in calibration says little.
  constexpr int64_t kMostStepsBelowZero = 16;
  if (best.zero_point <= kMostStepsBelowZero) return best;
  double best_error = expected_error(weights, ranges, best);
  for (float smoothing : {0.5F, 0.75F}) {
    Steps steps = steps_for(ranges, smoothing);
    const double error = expected_error(weights, ranges, steps);
    if (!(error * kLeastGain < best_error)) break;
    best = std::move(steps);
    best_error = error;
  }
  return best;
}

// The root mean square of the rounded input, in steps.
double usual_size(const ChannelRanges& ranges, const Steps& steps) {
  double squares = 0;
  for (size_t i = 0; i < steps.sizes.size(); ++i) squares += ranges.mean_square[i] / steps.sizes[i] / steps.sizes[i];
  return std::sqrt(squares / static_cast<double>(steps.sizes.size()));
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
  return varying == 0 || 2 * coarse > varying;
}

}  // namespace

Signal signal_of(const ChannelRanges& ranges, const Steps& steps, int64_t channel) {
  const float mean = ranges.mean[channel] / steps.sizes[channel];
  return {mean,
          std::max(ranges.mean_square[channel] / steps.sizes[channel] / steps.sizes[channel] - mean * mean, 0.0F)};
}

std::optional<Steps> choose_steps(const LayerWeights& weights, const ChannelRanges& ranges) {
  // A few colours fill too little of a word to gain.
  constexpr int64_t kLeastImageDepth = 64;
  if (ranges.samples < kLeastSamples || weights.depth() > kMaxIntegerDepth ||
      (weights.inputs() <= kImageChannels && weights.depth() < kLeastImageDepth)) {
    return std::nullopt;
  }
  const Steps steps = best_steps(weights, ranges);
  // Rounding as it runs costs little more, unless it means doing without Winograd's algorithm.
  const double least_size = weights.taps() == 9 ? 4 : 8;
  return is_too_coarse(ranges, steps) || usual_size(ranges, steps) < least_size ? std::nullopt : std::optional(steps);
}

void ChannelRanges::merge(const ChannelRanges& other) {
  samples += other.samples;
  const auto share = static_cast<float>(other.samples / samples);
  for (size_t i = 0; i < least.size(); ++i) {
    least[i] = std::min(least[i], other.least[i]);
    most[i] = std::max(most[i], other.most[i]);
    mean[i] = std::lerp(mean[i], other.mean[i], share);
    mean_square[i] = std::lerp(mean_square[i], other.mean_square[i], share);
  }
}

bool Calibration::add(const RangeProbe& probe, std::span<const Tensor> results) {
  const auto next = [&] { return elements_of<float>(std::exchange(results, results.subspan(1))[0]); };
  for (const NodeId id : probe.layers) {
    if (!std::ranges::all_of(results.first(5), all_finite)) return false;
    const ChannelRanges seen{next(), next(), next(), next(), next()[0]};
    const auto [entry, is_new] = layers.try_emplace(id, seen);
    if (!is_new) entry->second.merge(seen);
  }
  for (const NodeId id : probe.values) {
    ValueRange& range = values[id];
    const ValueRange seen{next()[0], next()[0], next()[0]};
    const double most = std::isnan(seen.most) ? HUGE_VAL : seen.most;
    range = {std::min(range.least, seen.least), std::max(range.most, most), range.count + seen.count};
  }
  return true;
}

RangeProbe probe_ranges(const Graph& graph) {
  RangeProbe probe;
  std::vector<NodeId> outputs;
  std::vector<NodeId> extremes;
  const std::vector<bool> needed = needs_range(graph);
  const auto watch = [&](NodeId id, Value x) {
    if (std::ranges::count(probe.values, id) > 0) return;
    for (Op extreme : {Op::Min, Op::Max}) extremes.push_back(reduce(extreme, x, axis_range(0, x.rank())).id());
    extremes.push_back(scalar(x.graph(), DType::Float32, product(x.shape())).id());
    probe.values.push_back(id);
  };
  const auto watch_channels = [&](const Rewriting& at) {
    const Value x = at.operands[0];
    const int channels = at.node.op == Op::Conv ? 1 : x.rank() - 1;
    Sizes axes = axis_range(0, x.rank());
    std::erase(axes, channels);
    Dim samples = 1;
    for (int64_t axis : axes) samples = samples * x.size(axis);
    if (samples == 0) return;
    for (Op extreme : {Op::Min, Op::Max}) outputs.push_back(flatten(reduce(extreme, x, axes)).id());
    for (const Value& power : {x, x * x}) outputs.push_back(flatten(mean(power, axes)).id());
    outputs.push_back(scalar(at.graph, DType::Float32, samples).id());
    probe.layers.push_back(at.id);
  };
  // The rows follow their node, so that its value need not be kept.
  probe.graph = rewrite(graph, [&](const Rewriting& at) {
    if (at.node.op != Op::Take && layer_weights_of(graph, at.node)) watch_channels(at);
    const Value result = at.copy();
    const auto may_be_empty = [&](const Dim& size) { return depends_on_data(at.graph, size); };
    if (!needed[at.id] || std::ranges::any_of(result.shape(), may_be_empty)) return result;
    if (at.node.op == Op::Conv && product(at.operands[0].shape()) != 0) watch(at.node.operands[0], at.operands[0]);
    watch(at.id, result);
    return result;
  });
  outputs.insert(outputs.end(), extremes.begin(), extremes.end());
  probe.graph.outputs = std::move(outputs);
  probe.graph.state_writes.clear();
  probe.graph.input_writes.clear();
  return probe;
}

}  // namespace kiln
