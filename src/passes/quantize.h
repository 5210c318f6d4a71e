#pragma once

#include "core/number_format.h"
#include "core/thread_pool.h"
#include "ir/module.h"
#include "passes/calibration.h"
#include "passes/layer_weights.h"

// Narrower weights for a module whose weights are constants. Unlike the other passes, this one changes the answer.
namespace kiln {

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
