// Depthwise convolution, and convolution in groups narrower than a vector, with a vector running across the channels.
#include "kernels/simd/functions.h"
#include "kernels/simd/strips.h"
#include "kernels/simd/table.h"

namespace kiln::kernels::KILN_ISA {
namespace {

KILN_INLINE void store_strip(const DepthwiseRow& row, int64_t first, int64_t count, int64_t channel, Part part,
                             Vec (&sums)[kStrip]) {
  Finish(row.epilogue, channel, part).store(sums, count, row.y, first * row.y_stride + channel, row.y_stride);
}

KILN_INLINE void activate_strip(const DepthwiseRow& row, int64_t first, int64_t count) {
  if (runs_after_store(row.epilogue.activation))
    activate(row.epilogue.activation, {row.y + first * row.y_stride, row.y_stride}, count, row.channels);
}

template <class Strip>
KILN_INLINE void convolve_vector(const DepthwiseRow& row, Strip strip, int64_t channel, Part part) {
  Vec sums[kStrip] = {};
  const float* taps = row.weights.first + channel;
  for (int64_t line = 0; line < row.tap_rows; ++line, taps += row.weights.row_stride) {
    Vec weights[Strip::kTaps];
    KILN_UNROLL
    for (int tap = 0; tap < Strip::kTaps; ++tap) weights[tap] = part.load(taps + tap * row.weights.column_stride);
    strip.each_term(row, line, channel, part,
                    [&](Vec x, int pixel, int tap) __attribute__((always_inline)) { sums[pixel] += x * weights[tap]; });
  }
  store_strip(row, strip.first, strip.count, channel, part, sums);
}

template <int kTaps, int kStride>
[[gnu::flatten]] void convolve_row(const DepthwiseRow& request) {
  const DepthwiseRow row = request;
  each_strip<kTaps, kStride>(row, [&](auto strip) {
    for_each_vector(row.channels, [&](int64_t channel, Part part) { convolve_vector(row, strip, channel, part); });
    activate_strip(row, strip.first, strip.count);
  });
}

// Every turn reads the same window of pixels, so that is first gathered where it cannot leave L1.
template <int kStride, int kPixels>
[[gnu::flatten]] void convolve_groups(const DepthwiseRow& request) {
  constexpr int kSpan = (kPixels - 1) * kStride + kGroupTaps;
  const DepthwiseRow row = request;
  const Part part(row.channels);
  for (int64_t first = 0; first < row.y_width; first += kPixels) {
    Vec window[kGroupTaps][kSpan];
    for (int64_t line = 0; line < row.tap_rows; ++line) {
      for (int64_t i = 0, column = first * kStride - row.pad; i < kSpan; ++i, ++column) {
        const float* x = row.x.first + (line_offset(row, line) + column * row.x.column_stride);
        window[line][i] = column >= 0 && column < row.width ? part.load(x) : Vec{};
        __builtin_prefetch(x + kStride * row.x.row_stride);
      }
    }
    Vec totals[kStrip] = {};
    for (int turn = 0; turn < row.group; ++turn) {
      Vec sums[kPixels] = {};
      const float* taps = row.weights.first + turn * row.turn_stride;
      _Pragma("GCC unroll 1") for (int64_t line = 0; line < row.tap_rows; ++line, taps += kGroupTaps * kLanes) {
        const Vec weights[kGroupTaps] = {load(taps), load(taps + kLanes), load(taps + 2 * kLanes)};
        KILN_UNROLL
        for (int i = 0; i < kSpan; ++i) {
          const Vec x = in_register(window[line][i]);
          KILN_UNROLL
          for (int tap = 0; tap < kGroupTaps; ++tap) {
            if (i >= tap && (i - tap) % kStride == 0 && (i - tap) / kStride < kPixels)
              sums[(i - tap) / kStride] += x * weights[tap];
          }
        }
      }
      KILN_UNROLL
      for (int i = 0; i < kPixels; ++i) totals[i] += exchange_lanes(sums[i], turn);
    }
    store_strip(row, first, smaller(kPixels, row.y_width - first), 0, part, totals);
  }
  activate_strip(row, 0, row.y_width);
}

// A strip that is a pixel shorter is as fast, and wastes less if as many cover the row.
template <int kStride>
void convolve_groups(const DepthwiseRow& row) {
  const bool shorter_fits = (row.y_width + kStrip - 1) / kStrip * (kStrip - 1) >= row.y_width;
  shorter_fits ? convolve_groups<kStride, kStrip - 1>(row) : convolve_groups<kStride, kStrip>(row);
}

[[gnu::flatten]] void convolve_any_row(const DepthwiseRow& request) {
  const DepthwiseRow row = request;
  each_strip_of_any_window(row, [&]<bool kAtEdge>(int64_t first, int64_t channel, Part part) {
    Vec sums[kStrip] = {};
    for (int64_t line = 0; line < row.tap_rows; ++line) {
      const float* x = row.x.first + line_offset(row, line) + channel;
      const float* taps = row.weights.first + line * row.weights.row_stride + channel;
      for (int64_t tap = 0; tap < row.tap_columns; ++tap) {
        const Vec weight = part.load(taps + tap * row.weights.column_stride);
        each_pixel<kAtEdge>(row, first, x, tap, part, [&](Vec value, int pixel) { sums[pixel] += weight * value; });
      }
    }
    store_strip(row, first, smaller(kStrip, row.y_width - first), channel, part, sums);
  });
  activate_strip(row, 0, row.y_width);
}

void depthwise_row(const DepthwiseRow& row) {
  if (row.group > 1) return row.stride == 1 ? convolve_groups<1>(row) : convolve_groups<2>(row);
  if (has_window(row, 3, 1)) return convolve_row<3, 1>(row);
  if (has_window(row, 3, 2)) return convolve_row<3, 2>(row);
  if (has_window(row, 5, 1)) return convolve_row<5, 1>(row);
  if (has_window(row, 5, 2)) return convolve_row<5, 2>(row);
  if (has_window(row, 7, 1)) return convolve_row<7, 1>(row);
  // The phases of a strided layer's gradient.
  if (has_window(row, 1, 1)) return convolve_row<1, 1>(row);
  if (has_window(row, 2, 1)) return convolve_row<2, 1>(row);
  convolve_any_row(row);
}

}  // namespace

void add_depthwise_kernels(Microkernels& table) { table.depthwise_row = depthwise_row; }

}  // namespace kiln::kernels::KILN_ISA
