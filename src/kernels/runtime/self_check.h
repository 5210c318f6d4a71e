#pragma once

#include "kernels/runtime/microkernels.h"

namespace kiln::kernels {

/// Whether each kernel that takes bytes or bfloat16 gives what the float32 one does, on a small product that is exact
/// in all of them. A virtual machine may claim a matrix unit whose state it does not keep.
bool kernels_agree(const Microkernels& table);

}  // namespace kiln::kernels
