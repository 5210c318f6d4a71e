#pragma once

#include <functional>
#include <set>
#include <string_view>

#include "ir/module.h"

/// Rewrites that help every target. Each keeps the answer, NaN and infinity included, up to rounding.
namespace kiln {

/// Makes constants of the state that no method writes, bar the `variables`, and drops the state that none uses.
Module freeze(Module module, const std::set<std::string>& variables = {});

/// Removes steps that do nothing and joins chains of views. Gradient markers go too, so differentiate first.
Graph simplify(const Graph& graph);

/// Computes what depends only on constants. Views of constants and results far larger than their operands stay as
/// they are: a target reads the former for free, and the latter would bloat the file.
Graph fold_constants(const Graph& graph);

/// Moves an activation, bias or scale ahead of the reshapes and permutes between it and its layer, where it can be
/// folded or fused. With `with_addends`, so does a sum with a whole tensor.
Graph hoist_over_views(const Graph& graph, bool with_addends);

/// Moves a per-channel scale and shift, which is what an evaluating BatchNorm is, into the weights and bias of the
/// convolution or matrix product before it.
Graph fold_scales(const Graph& graph);

/// Where only one slice of a value is read, as of a transformer's last block, computes only that. It keeps gradient
/// markers.
Graph narrow_to_slices(const Graph& graph);

/// Computes float16 and bfloat16 operators in float32, and rounds only what is stored, returned, compared or cast by
/// the model itself. Weights and caches stay in 16 bits, behind `dequantize`. The result is nearer to the exact one.
Graph widen_halves(const Graph& graph);

/// Keeps one of each set of nodes with the same operator, operands and attributes.
Graph merge_duplicates(const Graph& graph);

/// Replaces each composite that `keep` declines with its expansion, until none is left.
Graph expand_composites(const Graph& graph, const std::function<bool(const Node&)>& keep);

/// Told of each stage as it ends.
using StageObserver = std::function<void(std::string_view stage, const Module& module)>;

/// The standard sequence, on every method.
void optimize(Module& module, const StageObserver& observer = {});

}  // namespace kiln
