#pragma once

#include "ir/graph.h"

namespace kiln::exporting {

/// Leaves loops that only carry values: each result that was stacked is put, round by round, in a carried tensor.
Graph without_stacking(const Graph& graph);

}  // namespace kiln::exporting
