#pragma once

#include "kernels/runtime/microkernels.h"

namespace kiln::kernels {

/// An algorithm that mixes neighbours, as Winograd's does, adds each to results that should not depend on it and then
/// cancels it, which leaves its rounding error behind. This says whether that is harmless for a block of pixels: they
/// are finite, and all zero or alike in their largest magnitude. Any other block must be computed directly.
/// A matrix's rows are a block of one column.
inline bool is_safe_to_mix(const Microkernels& micro, Pixels<const float> block, int64_t rows, int64_t columns,
                           int64_t channels) {
  // The least pixel's results lose up to seven bits more than the others. A trained network's features rarely differ
  // so.
  constexpr float kMaxRatio = 128;
  // Mixed values exceed the results, and must not overflow where those would not.
  constexpr float kMaxMagnitude = 0x1p64F;
  const Magnitudes found = micro.measure_pixels(block, rows, columns, channels);
  return found.greatest <= kMaxMagnitude && found.greatest <= found.least * kMaxRatio;
}

}  // namespace kiln::kernels
