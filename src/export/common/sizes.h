#pragma once

#include "ir/builder.h"

namespace kiln::exporting {

/// A size as arithmetic on int64 and float64 scalars, in which each `size` node is a lone symbol.
Value size_as_arithmetic(Graph& graph, const Dim& size);

}  // namespace kiln::exporting
