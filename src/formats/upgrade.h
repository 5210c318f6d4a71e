#pragma once

#include <optional>

#include "ir/module.h"

namespace kiln {

/// Brings a module that was read from a .kiln file of an earlier format version up to the present one.
void upgrade(Module& module, uint32_t version);

/// Adds the nodes that stand for an operator of an earlier version, if this is the name of one.
std::optional<Value> upgraded_node(std::string_view name, std::span<const Value> operands,
                                   const Attributes& attributes);

}  // namespace kiln
