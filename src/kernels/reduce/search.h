#pragma once

#include "kernels/reduce/lanes.h"

namespace kiln::kernels {

/// Where each of `queries` values for each row of `sorted` would go in it: before its equals, or to their `right`.
/// Both are dense, and of float32, float64 or int64.
void search_sorted(const Lanes& rows, const void* sorted, const void* values, int64_t queries, bool right,
                   int64_t* places, const CpuContext& cpu);

/// The first `count` positions at which a mask is true, and zeros if it has fewer.
void find_true_positions(const uint8_t* mask, int64_t length, int64_t* positions, int64_t count, const CpuContext& cpu);

}  // namespace kiln::kernels
