#pragma once

#include <cmath>

#include "core/number_format.h"
#include "core/thread_pool.h"
#include "ir/module.h"
#include "passes/layer_weights.h"

// Narrower weights for a module whose weights are constants. Unlike the other passes, this one changes the answer.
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

/// For weights of this shape, with their outputs first.
bool gains_from_narrow_weights(const Sizes& shape, int64_t groups);

/// The weights that take another format than the rest. Float32 leaves them and their layers alone.
using WiderWeights = std::map<LayerWeights::Key, Format>;

/// Holds the weights of matrix products, convolutions and embeddings in `format`, behind `dequantize`. With int8,
/// layers whose ranges can be trusted round their input to 8 bits by them, and the others may as they run. The module's
/// halves must have been widened. The calibrated ranges stay in the graph, for `round_results`. Returns how many nodes
/// changed.
int64_t quantize(Module& module, Format format, const Calibration& calibration = {},
                 const ThreadPool& pool = ThreadPool(1), const WiderWeights& wider = {});

/// Keeps KV caches in bfloat16: float32 state that is only ever added to, and read as the keys or values of attention.
void narrow_caches(Module& module);
/// Makes such caches float32 again, for the runtimes that have no bfloat16 kernels.
void widen_caches(Module& module);

}  // namespace kiln
