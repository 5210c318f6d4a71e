#pragma once

#include "ir/builder.h"

// What the rules for branches and loops share.
namespace kiln {

/// With every composite that has no gradient rule expanded.
Graph with_gradient_rules(Graph graph);

/// The gradient of each variable, given that of each result. One that no result depends on gets zeros.
std::vector<Value> pull_back(std::span<const Value> results, std::span<const Value> incoming,
                             std::vector<Value> variables);

class Backward;
void cond_rule(const Backward& back);
void custom_gradient_rule(const Backward& back);

}  // namespace kiln
