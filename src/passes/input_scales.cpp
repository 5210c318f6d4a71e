#include "passes/input_scales.h"

#include <algorithm>
#include <cmath>

#include "core/window.h"
#include "ir/quantized.h"

namespace kiln {
namespace {

// With `smoothing`, a channel with outliers gets a longer step and so larger weights, and the two share the loss (Xiao
// and others, "SmoothQuant", 2023).
InputScales scales_for(const ChannelRanges& ranges, float smoothing) {
  const size_t channels = ranges.least.size();
  std::vector<float> reaches(channels);
  for (size_t i = 0; i < channels; ++i) reaches[i] = std::max(-ranges.least[i], ranges.most[i]);
  // A channel that happened to be quiet in calibration must still have room.
  std::vector<float> sorted = reaches;
  std::ranges::sort(sorted);
  const float quietest = std::max({sorted[channels / 2], sorted.back() / 1024, 1e-12F});

  InputScales scales{std::vector<float>(channels)};
  float low = 0;
  float high = 0;
  for (size_t i = 0; i < channels; ++i) {
    scales.by_channel[i] = std::pow(std::max(reaches[i], quietest), smoothing);
    low = std::min(low, ranges.least[i] / scales.by_channel[i]);
    high = std::max(high, ranges.most[i] / scales.by_channel[i]);
  }
  const float unit = std::max(high - low, 1e-12F) / 255;
  scales.zero_point = -std::lround(low / unit);
  for (float& scale : scales.by_channel) scale *= unit;
  return scales;
}

// The results' squared error, up to a factor, if the inputs' and the weights' roundings are independent noise.
double expected_error(const LayerWeights& weights, const ChannelRanges& ranges, const InputScales& scales) {
  std::vector<float> variances(scales.by_channel.size());
  for (int64_t i = 0; i < std::ssize(variances); ++i) variances[i] = signal_of(ranges, scales, i).variance;
  std::vector<float> row(weights.depth());
  const int64_t taps = weights.taps();
  double error = 0;
  for (int64_t output = 0; output < weights.outputs(); ++output) {
    weights.read(output, row.data());
    float largest = 0;
    double variance = 0;
    for (int64_t i = 0, channel = weights.first_channel(output); i < std::ssize(row); ++channel) {
      for (const int64_t end = i + taps; i < end; ++i) {
        const float weight = row[i] * scales.by_channel[channel];
        largest = std::max(largest, std::fabs(weight));
        error += weight * weight;
        variance += variances[channel];
      }
    }
    error += variance * (largest / 127) * (largest / 127);
  }
  return error;
}

InputScales best_scales(const LayerWeights& weights, const ChannelRanges& ranges) {
  // Smoothing leaves less room for what calibration did not see, so more of it must clearly pay.
  constexpr double kLeastGain = 1.5;
  InputScales best = scales_for(ranges, 0);
  // After a ReLU or a GELU a channel is mostly silent, and what it reached in calibration says little.
  constexpr int64_t kMostStepsBelowZero = 16;
  if (best.zero_point <= kMostStepsBelowZero) return best;
  double best_error = expected_error(weights, ranges, best);
  for (float smoothing : {0.5F, 0.75F}) {
    InputScales scales = scales_for(ranges, smoothing);
    const double error = expected_error(weights, ranges, scales);
    if (!(error * kLeastGain < best_error)) break;
    best = std::move(scales);
    best_error = error;
  }
  return best;
}

// The root mean square of the rounded input, in steps.
double usual_size(const ChannelRanges& ranges, const InputScales& scales) {
  double squares = 0;
  for (size_t i = 0; i < scales.by_channel.size(); ++i)
    squares += ranges.mean_square[i] / scales.by_channel[i] / scales.by_channel[i];
  return std::sqrt(squares / static_cast<double>(scales.by_channel.size()));
}

// Whether a few huge values, such as a transformer keeps in some tokens, leave the usual channel only a few steps.
bool is_too_coarse(const ChannelRanges& ranges, const InputScales& scales) {
  constexpr float kLeastDeviation = 2;
  int64_t varying = 0;
  int64_t coarse = 0;
  for (int64_t i = 0; i < std::ssize(scales.by_channel); ++i) {
    if (ranges.least[i] == ranges.most[i]) continue;
    ++varying;
    coarse += signal_of(ranges, scales, i).variance < kLeastDeviation * kLeastDeviation ? 1 : 0;
  }
  return varying == 0 || 2 * coarse > varying;
}

}  // namespace

Signal signal_of(const ChannelRanges& ranges, const InputScales& scales, int64_t channel) {
  const float mean = ranges.mean[channel] / scales.by_channel[channel];
  return {mean,
          std::max(ranges.mean_square[channel] / scales.by_channel[channel] / scales.by_channel[channel] - mean * mean,
                   0.0F)};
}

std::optional<InputScales> choose_input_scales(const LayerWeights& weights, const ChannelRanges& ranges) {
  // A few colours fill too little of a word to gain.
  constexpr int64_t kLeastImageDepth = 64;
  if (ranges.samples < kLeastSamples || weights.depth() > kMaxIntegerDepth ||
      (weights.inputs() <= kImageChannels && weights.depth() < kLeastImageDepth)) {
    return std::nullopt;
  }
  const InputScales scales = best_scales(weights, ranges);
  // Rounding as it runs costs little more, unless it means doing without Winograd's algorithm.
  const double least_size = weights.taps() == 9 ? 4 : 8;
  return is_too_coarse(ranges, scales) || usual_size(ranges, scales) < least_size ? std::nullopt
                                                                                  : std::optional(scales);
}

}  // namespace kiln
