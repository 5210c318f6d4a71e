#pragma once

#include "passes/calibration.h"
#include "passes/layer_weights.h"
#include "passes/rounding.h"

namespace kiln {

/// A range from fewer values of each channel says little of the next input's.
constexpr double kLeastSamples = 32;

/// How a layer's input is rounded to a byte. The layer's weights absorb the scales.
struct InputScales {
  std::vector<float> by_channel;
  int64_t zero_point = 0;
};

/// Null where fixed scales would do badly, and the layer had better find them as it runs.
std::optional<InputScales> choose_input_scales(const LayerWeights& weights, const ChannelRanges& ranges);

Signal signal_of(const ChannelRanges& ranges, const InputScales& scales, int64_t channel);

}  // namespace kiln
