#pragma once

#include "kernels/reduce/lanes.h"

namespace kiln::kernels {

/// Floats run in float64, as PyTorch's do, and integers wrap. A position is that of the last extreme or NaN so far.
enum class ScanOp : uint8_t { Sum, Prod, ArgMax, ArgMin, LogSumExp };

/// Scans each lane of float32, float64 or int64, perhaps from its end. Unless it gives positions, it may work in place.
void scan(ScanOp op, const Lanes& lanes, bool reversed, const void* x, void* y, const CpuContext& cpu);

}  // namespace kiln::kernels
