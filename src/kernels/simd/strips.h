#pragma once

#include "kernels/simd/vector.h"

// How depthwise convolution and its gradient walk a row: a strip of results at a time.
namespace kiln::kernels::KILN_ISA {

// Eight sums hide the FMA latency, and leave room for seven weights in sixteen registers.
constexpr int kStrip = 8;

KILN_INLINE bool has_window(const DepthwiseRow& row, int taps, int stride) {
#if !defined(KILN_NEON)
  if (kLanes == 4 && taps > 3) return false;  // the portable set is a last resort, and is kept small
#endif
  return row.tap_columns == taps && row.stride == stride && (row.dilation == 1 || taps == 1);
}

KILN_INLINE int64_t line_offset(const DepthwiseRow& row, int64_t line) {
  return line * row.x.row_stride - (line >= row.wrap_line ? row.wrap : 0);
}

template <int kTapCount, int kStride, bool kAtEdge>
struct Strip {
  static constexpr int kTaps = kTapCount;
  static constexpr int kSpan = (kStrip - 1) * kStride + kTaps;

  KILN_INLINE Strip(const DepthwiseRow& row, int64_t first_pixel)
      : first(first_pixel), count(kAtEdge ? smaller(kStrip, row.y_width - first) : kStrip) {
    const int64_t left = first * kStride - row.pad;
    const auto below = [](int64_t end) { return end <= 0 ? 0U : (1U << smaller(end, kSpan)) - 1; };
    inside = kAtEdge ? below(row.width - left) & ~below(-left) : ~0U;
  }

  KILN_INLINE bool has(int pixel) const { return !kAtEdge || pixel < count; }

  /// Calls `term(x, pixel, tap)` for one line of taps. Each input vector is loaded once, for all the terms that read
  /// it.
  template <class Term>
  KILN_INLINE void each_term(const DepthwiseRow& row, int64_t line, int64_t channel, Part part, Term term) const {
    const int64_t step = row.x.column_stride;
    const float* at = row.x.first + (line_offset(row, line) + (first * kStride - row.pad) * step + channel);
    KILN_UNROLL
    for (int i = 0; i < kSpan; ++i, at += step) {
      at = opaque(at);
      if (kAtEdge && (inside >> i & 1) == 0) continue;
      const Vec x = in_register(part.load(at));
      KILN_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        if (i >= tap && (i - tap) % kStride == 0 && (i - tap) / kStride < kStrip) term(x, (i - tap) / kStride, tap);
      }
    }
  }

  int64_t first;
  int64_t count;
  /// Bit i is set when input i of the span is in the image.
  uint32_t inside;
};

/// The same for any window, which loads each input vector again for each term. Calls `term(x, pixel)` for one tap.
template <bool kAtEdge, class Term>
KILN_INLINE void each_pixel(const DepthwiseRow& row, int64_t first, const float* line, int64_t tap, Part part,
                            Term term) {
  const int64_t left = first * row.stride + tap * row.dilation - row.pad;
  const int64_t step = row.stride * row.x.column_stride;
  const float* at = line + left * row.x.column_stride;
  KILN_UNROLL
  for (int i = 0; i < kStrip; ++i, at = opaque(at + step)) {
    const int64_t column = left + i * row.stride;
    if (!kAtEdge || (first + i < row.y_width && column >= 0 && column < row.width)) term(part.load(at), i);
  }
}

/// Calls `body.operator()<kAtEdge>(first pixel, channel, part)` for each strip and vector. Only at an edge is a part
/// not whole.
template <class Body>
KILN_INLINE void each_strip_of_any_window(const DepthwiseRow& row, Body body) {
  for (int64_t first = 0; first < row.y_width; first += kStrip) {
    const int64_t left = first * row.stride - row.pad;
    const bool is_inside = left >= 0 && first + kStrip <= row.y_width &&
                           left + (kStrip - 1) * row.stride + (row.tap_columns - 1) * row.dilation < row.width;
    int64_t channel = 0;
    for (; is_inside && channel + kLanes <= row.channels; channel += kLanes)
      body.template operator()<false>(first, channel, Part(kLanes));
    for (; channel < row.channels; channel += kLanes)
      body.template operator()<true>(first, channel, Part(row.channels - channel));
  }
}

template <int kTaps, int kStride, class Body>
KILN_INLINE void each_strip(const DepthwiseRow& row, Body body) {
  for (int64_t first = 0; first < row.y_width; first += kStrip) {
    const int64_t left = first * kStride - row.pad;
    if (left >= 0 && left + Strip<kTaps, kStride, false>::kSpan <= row.width && first + kStrip <= row.y_width) {
      body(Strip<kTaps, kStride, false>(row, first));
    } else {
      body(Strip<kTaps, kStride, true>(row, first));
    }
  }
}

}  // namespace kiln::kernels::KILN_ISA
