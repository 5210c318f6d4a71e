#pragma once

#include "engine/plan/plan.h"

namespace kiln::engine {

/// Joins each depthwise convolution with the convolution before it, and with the projection or channel sums after it.
/// Whether they then run depth first is decided for each shape.
void fuse_blocks(Plan& plan);

}  // namespace kiln::engine
