#pragma once

#include "passes/layer_weights.h"
#include "passes/quantize.h"
#include "passes/rounding.h"

namespace kiln {

/// A range from fewer values of each channel says little of the next input's.
constexpr double kLeastSamples = 32;

/// The size of one unit of each input channel once it is rounded to a byte, which its weights then absorb.
struct Steps {
  std::vector<float> sizes;
  int64_t zero_point = 0;
};

/// Null where fixed steps would do badly, and the layer had better find them as it runs.
std::optional<Steps> choose_steps(const LayerWeights& weights, const ChannelRanges& ranges);

Signal signal_of(const ChannelRanges& ranges, const Steps& steps, int64_t channel);

}  // namespace kiln
