#pragma once

#include "core/number_format.h"
#include "core/thread_pool.h"
#include "ir/module.h"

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

/// For the layers of one method.
struct Calibration {
  size_t method = 0;
  std::map<NodeId, ChannelRanges> layers;
};

/// A graph with the same inputs, which changes nothing and gives the five fields of a ChannelRanges for each layer.
struct RangeProbe {
  Graph graph;
  std::vector<NodeId> layers;
};

RangeProbe probe_ranges(const Graph& graph);

/// For weights of this shape, with their outputs first.
bool gains_from_narrow_weights(const Sizes& shape, int64_t groups);

/// Holds the weights of matrix products, convolutions and embeddings in `format`, behind `dequantize`. With int8,
/// layers whose ranges can be trusted round their input to 8 bits by them, and the others may as they run. The module's
/// halves must have been widened. Returns how many nodes changed.
int64_t quantize(Module& module, Format format, const Calibration& calibration = {},
                 const ThreadPool& pool = ThreadPool(1));

/// Keeps KV caches in bfloat16: float32 state that is only ever added to, and read as the keys or values of attention.
void narrow_caches(Module& module);

}  // namespace kiln
