#pragma once

#include "kiln/interrupt.h"

namespace kiln {

/// Marks a place where work can be dropped without harm. Cheap enough for each node or step.
void stop_if_asked();

/// While one lives, its thread is not stopped.
class Uninterruptible {
 public:
  Uninterruptible();
  ~Uninterruptible();
  Uninterruptible(const Uninterruptible&) = delete;
  Uninterruptible& operator=(const Uninterruptible&) = delete;
};

}  // namespace kiln
