#pragma once

#include "engine/plan/plan.h"

namespace kiln::engine {

struct ArenaPlacement {
  /// Where each of the plan's arena buffers starts, in bytes.
  Sizes offsets;
  int64_t bytes;
};

/// Each buffer lives from the first step that touches it to the last.
ArenaPlacement place_buffers(const Plan& plan, SymbolValues symbols);

}  // namespace kiln::engine
