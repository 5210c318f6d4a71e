#pragma once

#include "engine/plan/plan.h"

namespace kiln::engine {

/// Joins a matrix product to the loop that turns it into new state, as an optimiser does a linear layer's gradient.
/// The pair then runs a band of rows at a time, so the gradient is never stored whole.
void fuse_updates(Plan& plan);

}  // namespace kiln::engine
