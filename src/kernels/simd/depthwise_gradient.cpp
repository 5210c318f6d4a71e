// The way back through depthwise convolution, to its weights.
#include "kernels/simd/strips.h"
#include "kernels/simd/table.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// Pixels go in strips with all their channels, which reads memory in order; the sums wait in L1 meanwhile.
template <class Strip>
KILN_INLINE void add_strip(const DepthwiseRow& row, Strip strip, Pixels<float> sums) {
  for (int64_t channel = 0; channel < row.channels; channel += kLanes) {
    const Part part(row.channels - channel);
    Vec gradients[kStrip];
    KILN_UNROLL
    for (int i = 0; i < kStrip; ++i)
      gradients[i] = strip.has(i) ? part.load(row.y + (strip.first + i) * row.y_stride + channel) : Vec{};
    for (int64_t line = 0; line < row.tap_rows; ++line) {
      Vec totals[Strip::kTaps] = {};
      strip.each_term(row, line, channel, part, [&](Vec x, int pixel, int tap) __attribute__((always_inline)) {
        if (strip.has(pixel)) totals[tap] += x * gradients[pixel];
      });
      KILN_UNROLL
      for (int tap = 0; tap < Strip::kTaps; ++tap) {
        float* sum = sums.first + line * sums.row_stride + tap * sums.column_stride + channel;
        store(sum, load(sum) + totals[tap]);
      }
    }
  }
}

template <int kTaps, int kStride>
[[gnu::flatten]] void add_row(const DepthwiseRow& request, Pixels<float> sums) {
  const DepthwiseRow row = request;
  each_strip<kTaps, kStride>(row, [&](auto strip) { add_strip(row, strip, sums); });
}

[[gnu::flatten]] void add_any_row(const DepthwiseRow& request, Pixels<float> sums) {
  const DepthwiseRow row = request;
  each_strip_of_any_window(row, [&]<bool kAtEdge>(int64_t first, int64_t channel, Part part) {
    Vec gradients[kStrip];
    KILN_UNROLL
    for (int i = 0; i < kStrip; ++i)
      gradients[i] =
          !kAtEdge || first + i < row.y_width ? part.load(row.y + (first + i) * row.y_stride + channel) : Vec{};
    for (int64_t line = 0; line < row.tap_rows; ++line) {
      for (int64_t tap = 0; tap < row.tap_columns; ++tap) {
        float* sum = sums.first + line * sums.row_stride + tap * sums.column_stride + channel;
        Vec totals[2] = {};
        each_pixel<kAtEdge>(row, first, row.x.first + line * row.x.row_stride + channel, tap, part,
                            [&](Vec x, int pixel) { totals[pixel % 2] += x * gradients[pixel]; });
        store(sum, load(sum) + (totals[0] + totals[1]));
      }
    }
  });
}

void depthwise_gradient_row(const DepthwiseRow& row, Pixels<float> sums) {
  if (has_window(row, 3, 1)) return add_row<3, 1>(row, sums);
  if (has_window(row, 3, 2)) return add_row<3, 2>(row, sums);
  if (has_window(row, 5, 1)) return add_row<5, 1>(row, sums);
  if (has_window(row, 5, 2)) return add_row<5, 2>(row, sums);
  if (has_window(row, 7, 1)) return add_row<7, 1>(row, sums);
  add_any_row(row, sums);
}

}  // namespace

void add_depthwise_gradient_kernels(Microkernels& table) { table.depthwise_gradient_row = depthwise_gradient_row; }

}  // namespace kiln::kernels::KILN_ISA
