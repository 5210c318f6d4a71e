// The way back through depthwise convolution and pooling.
#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// Up to kTaps neighbouring taps share each load of the gradient, and their sums hide each other's latency.
template <int kTaps>
KILN_INLINE void add_tap_products(const DepthwiseRow& row, const float* x, int64_t channel, int64_t first_tap,
                                  float* sums, int64_t sum_stride) {
  const Part part(row.channels - channel);
  const int64_t left = first_tap * row.dilation - row.pad;
  const int64_t reach = int64_t{kTaps - 1} * row.dilation;
  Vec totals[kTaps] = {};
  for (int64_t pixel = 0, column = left; pixel < row.y_width; ++pixel, column += row.stride) {
    const Vec gradient = part.load(row.y + pixel * row.y_stride + channel);
    const auto add = [&](int tap) __attribute__((always_inline)) {
      totals[tap] += gradient * part.load(x + (column + tap * row.dilation) * row.x.column_stride);
    };
    if (column >= 0 && column + reach < row.width) {
      KILN_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) add(tap);
      continue;
    }
    KILN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      if (column + tap * row.dilation >= 0 && column + tap * row.dilation < row.width) add(tap);
    }
  }
  KILN_UNROLL
  for (int tap = 0; tap < kTaps; ++tap) {
    float* sum = sums + (first_tap + tap) * sum_stride;
    store(sum, load(sum) + totals[tap]);
  }
}

[[gnu::flatten]] void depthwise_gradient_row(const DepthwiseRow& request, Pixels<float> sums) {
  const DepthwiseRow row = request;
  for (int64_t channel = 0; channel < row.channels; channel += kLanes) {
    for (int64_t line = 0; line < row.tap_rows; ++line) {
      const float* x = row.x.first + line * row.x.row_stride + channel;
      float* line_sums = sums.first + line * sums.row_stride + channel;
      int64_t tap = 0;
      for (; tap + 5 <= row.tap_columns; tap += 5)
        add_tap_products<5>(row, x, channel, tap, line_sums, sums.column_stride);
      for (; tap + 3 <= row.tap_columns; tap += 3)
        add_tap_products<3>(row, x, channel, tap, line_sums, sums.column_stride);
      for (; tap < row.tap_columns; ++tap) add_tap_products<1>(row, x, channel, tap, line_sums, sums.column_stride);
    }
  }
}

// Calls `visit(number, offset)` for each position of a window.
template <class Visitor>
KILN_INLINE void each_position(const PoolRow& row, const PoolSpan& span, Visitor visit) {
  int number = 0;
  for (int64_t line = 0; line < row.line_count; ++line) {
    for (int64_t i = 0; i < span.count; ++i)
      visit(number++, row.lines[line] + (span.first + i * span.step) * row.channels);
  }
}

// As in PyTorch, the first of equal maxima wins, but the last NaN.
KILN_INLINE Ints winners_of(const PoolRow& row, const PoolSpan& span, int64_t channel, Part part) {
  Vec best = splat(-kInfinity);
  Ints winners{};
  each_position(row, span, [&](int number, int64_t offset) {
    const Vec value = part.load(row.x + offset + channel);
    winners = value > best ? Ints{} + number : winners;
    winners = value != value ? Ints{} + number : winners;  // NOLINT(misc-redundant-expression)
    best = maximum(best, value);
  });
  return winners;
}

template <bool kMaximum>
[[gnu::flatten]] void pool_gradient_row(const PoolGradientRow& request) {
  const PoolRow row = request.row;
  float* const dx = request.dx;
  for (int64_t pixel = 0; pixel < row.span_count; ++pixel) {
    const PoolSpan span = row.spans[pixel];
    for_each_vector(request.count, [&](int64_t channel, Part part) {
      Vec gradient = part.load(row.y + pixel * row.channels + channel);
      if (!kMaximum) gradient /= row.divisor * static_cast<float>(span.divisor);
      const Ints winners = kMaximum ? winners_of(row, span, channel, part) : Ints{};
      each_position(row, span, [&](int number, int64_t offset) {
        const Vec share = kMaximum ? (winners == number ? gradient : Vec{}) : gradient;
        part.store(dx + offset + channel, part.load(dx + offset + channel) + share);
      });
    });
  }
}

}  // namespace

void add_window_gradient_kernels(Microkernels& table) {
  table.depthwise_gradient_row = depthwise_gradient_row;
  table.max_pool_gradient_row = pool_gradient_row<true>;
  table.average_pool_gradient_row = pool_gradient_row<false>;
}

}  // namespace kiln::kernels::KILN_ISA
