#pragma once

#include "export/stablehlo/document.h"

namespace kiln::stablehlo {

/// Leaves only the operators, and the dtypes of each, that IREE compiles well and rightly.
std::optional<Value> lower_node(const Rewriting& at);

/// A function for each method. State lives in globals, which `kiln_get_state` and `kiln_set_state` reach.
void translate(const Module& module, Document& document);

}  // namespace kiln::stablehlo
