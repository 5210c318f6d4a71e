#pragma once

#include "core/number_format.h"
#include "ir/module.h"

// Narrower weights for a module whose weights are constants. Unlike the other passes, this one changes the answer.
namespace kiln {

/// Names one weight, whichever layers and methods read it.
using WeightKey = std::pair<const std::byte*, bool>;

/// What each input channel of a weight's layers has been, over some number of calls.
struct ChannelRanges {
  std::vector<float> least;
  std::vector<float> most;
  std::vector<float> mean;
  std::vector<float> mean_square;
  int64_t calls = 1;

  void merge(const ChannelRanges& other);
};

using Calibration = std::map<WeightKey, ChannelRanges>;

/// A graph with the same inputs, which changes nothing and gives the four rows of a ChannelRanges for each key.
struct RangeProbe {
  Graph graph;
  std::vector<WeightKey> keys;
};

RangeProbe probe_ranges(const Graph& graph);

/// Holds the weights of matrix products, convolutions and embeddings in `format`, behind `dequantize`. Layers that
/// have ranges round their input to 8 bits too. Returns how many nodes changed.
int64_t quantize(Module& module, Format format, const Calibration& calibration = {});

}  // namespace kiln
