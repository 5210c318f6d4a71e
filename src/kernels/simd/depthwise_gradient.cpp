// The way back through depthwise convolution, to its weights.
#include "kernels/simd/strips.h"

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

void add_any_row(const DepthwiseRow& request, Pixels<float> sums) {
  const DepthwiseRow row = request;
  for (int64_t pixel = 0; pixel < row.y_width; ++pixel) {
    const float* gradient = row.y + pixel * row.y_stride;
    for (int64_t tap = 0; tap < row.tap_rows * row.tap_columns; ++tap) {
      const int64_t line = tap / row.tap_columns;
      const int64_t column = pixel * row.stride + tap % row.tap_columns * row.dilation - row.pad;
      if (column < 0 || column >= row.width) continue;
      const float* x = row.x.first + line * row.x.row_stride + column * row.x.column_stride;
      float* sum = sums.first + line * sums.row_stride + tap % row.tap_columns * sums.column_stride;
      for_each_vector(row.channels, [&](int64_t i, Part part) {
        store(sum + i, load(sum + i) + part.load(x + i) * part.load(gradient + i));
      });
    }
  }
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
