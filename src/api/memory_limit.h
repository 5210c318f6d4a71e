#pragma once

#include "api/checkpoint.h"
#include "kiln/compile.h"

namespace kiln::detail {

/// Marks as little of the step for recomputation as brings it within `training.memory_limit`. Throws InputError, with
/// the least that would do, if nothing does.
void limit_memory(Checkpoint& checkpoint, const TrainingOptions& training, const RunOptions& options);

}  // namespace kiln::detail
