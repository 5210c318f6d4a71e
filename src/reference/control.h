#pragma once

#include <functional>

#include "ir/graph.h"

namespace kiln::reference {

using SubgraphRunner = std::function<std::vector<Tensor>(const Subgraph& subgraph, std::span<const Tensor> inputs)>;

/// Every result of the branch or loop that `node` is one result of; or, for `measure`, its operand.
std::vector<Tensor> run_control(const Node& node, std::vector<Tensor> operands, const SubgraphRunner& run);

/// The node's own among those results. It gives values to the symbols that the node finds, and throws InputError if
/// they or the result's shape are not as declared.
Tensor accept_result(const Node& node, const std::vector<Tensor>& results, const std::vector<Symbol>& symbols,
                     Sizes& values);

}  // namespace kiln::reference
