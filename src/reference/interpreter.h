#pragma once

#include <map>
#include <span>

#include "ir/graph.h"

/// Plain loops that define what each operator means. Sums run in float64. Slow on purpose.
namespace kiln::reference {

/// One operator on real tensors; `attributes` hold no symbols. Not for inputs, state or control.
Tensor evaluate(Op op, const Attributes& attributes, std::span<const Tensor> operands);

/// Runs a graph, then stores what it writes to `state` and to `inputs`.
std::vector<Tensor> run(const Graph& graph, SymbolValues values, std::span<const Tensor> inputs,
                        std::map<std::string, Tensor>& state);

}  // namespace kiln::reference
