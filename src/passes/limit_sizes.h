#pragma once

#include "ir/module.h"

namespace kiln {

/// Gives each size of the inputs that has no upper bound this one, or its lower bound if that is more.
void limit_sizes(Module& module, int64_t limit);

}  // namespace kiln
