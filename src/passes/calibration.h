#pragma once

#include <cmath>
#include <map>
#include "ir/graph.h"

namespace kiln {

/// What each input channel of a layer has been.
struct ChannelRanges {
  std::vector<float> least;
  std::vector<float> most;
  std::vector<float> mean;
  std::vector<float> mean_square;
  /// How many values each channel had.
  double samples;

  void merge(const ChannelRanges& other);
};

/// What a whole value has been.
struct ValueRange {
  double least = HUGE_VAL;
  double most = -HUGE_VAL;
  /// How many elements there were.
  double count = 0;
};

/// A graph with the same inputs, which changes nothing and gives the fields of a ChannelRanges for each of `layers`
/// and of a ValueRange for each of `values`.
struct RangeProbe {
  Graph graph;
  std::vector<NodeId> layers;
  std::vector<NodeId> values;
};

/// For the nodes of one method.
struct Calibration {
  size_t method = 0;
  std::map<NodeId, ChannelRanges> layers;
  std::map<NodeId, ValueRange> values;

  /// Takes in the results of one call of the probe. False if a layer's input was not finite.
  bool add(const RangeProbe& probe, std::span<const Tensor> results);
};

RangeProbe probe_ranges(const Graph& graph);

}  // namespace kiln
