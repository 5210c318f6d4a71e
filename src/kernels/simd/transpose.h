#pragma once

#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {

KILN_INLINE void transpose(Vec (&rows)[kLanes]) {
  KILN_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    KILN_UNROLL
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip_low(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip_high(rows[i], rows[i + kLanes / 2]);
    }
    KILN_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// On AVX2, loads can swap the halves of vectors, which its shuffles are slow to do.
KILN_INLINE void transpose_whole_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
#if defined(KILN_AVX2)
  KILN_UNROLL
  for (int64_t half = 0; half < kLanes; half += 4) {
    Vec rows[4];
    KILN_UNROLL
    for (int i = 0; i < 4; ++i)
      rows[i] = _mm256_loadu2_m128(from + (i + 4) * from_stride + half, from + i * from_stride + half);
    const Vec pairs[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3]),
                         _mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    KILN_UNROLL
    for (int i = 0; i < 4; i += 2) {
      store(to + (half + i) * to_stride, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0x44));
      store(to + (half + i + 1) * to_stride, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0xee));
    }
  }
#else
  Vec square[kLanes];
  KILN_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * from_stride);
  transpose(square);
  KILN_UNROLL
  for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, square[i]);
#endif
}

}  // namespace kiln::kernels::KILN_ISA
