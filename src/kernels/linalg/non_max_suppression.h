#pragma once

#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// Whether each box overlaps no earlier one that stays. `scratch` has room for five floats a box.
void non_max_suppression(const float* boxes, int64_t count, double threshold, uint8_t* stays, float* scratch,
                         const CpuContext& cpu);

}  // namespace kiln::kernels
