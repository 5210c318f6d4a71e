// The way back through depthwise convolution and pooling.
#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// Pixels go in strips with all their channels, which reads memory in order; the sums wait in L1 meanwhile.
constexpr int64_t kStrip = 8;

// Each input vector is loaded once and feeds every tap that reads it.
template <int kTaps, int kStride, bool kAtEdge>
KILN_INLINE void add_strip(const DepthwiseRow& row, int64_t first, Pixels<float> sums) {
  constexpr int kSpan = (kStrip - 1) * kStride + kTaps;
  const int64_t left = first * kStride - row.pad;
  const int64_t count = row.y_width - first;
  uint32_t inside = 0;
  for (int i = 0; kAtEdge && i < kSpan; ++i) inside |= left + i >= 0 && left + i < row.width ? 1U << i : 0;
  for (int64_t channel = 0; channel < row.channels; channel += kLanes) {
    const Part part(row.channels - channel);
    Vec gradients[kStrip];
    KILN_UNROLL
    for (int i = 0; i < kStrip; ++i)
      gradients[i] = kAtEdge && i >= count ? Vec{} : part.load(row.y + (first + i) * row.y_stride + channel);
    for (int64_t line = 0; line < row.tap_rows; ++line) {
      Vec totals[kTaps] = {};
      int64_t at = line * row.x.row_stride + left * row.x.column_stride + channel;
      KILN_UNROLL
      for (int i = 0; i < kSpan; ++i, at += row.x.column_stride) {
        if (kAtEdge && (inside >> i & 1) == 0) continue;
        const Vec x = part.load(row.x.first + at);
        KILN_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          const int pixel = (i - tap) / kStride;
          if (i >= tap && (i - tap) % kStride == 0 && pixel < kStrip && (!kAtEdge || pixel < count))
            totals[tap] += x * gradients[pixel];
        }
      }
      KILN_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        float* sum = sums.first + line * sums.row_stride + tap * sums.column_stride + channel;
        store(sum, load(sum) + totals[tap]);
      }
    }
  }
}

template <int kTaps, int kStride>
void add_row(const DepthwiseRow& request, Pixels<float> sums) {
  const DepthwiseRow row = request;
  for (int64_t first = 0; first < row.y_width; first += kStrip) {
    const int64_t left = first * kStride - row.pad;
    if (left >= 0 && left + (kStrip - 1) * kStride + kTaps <= row.width && first + kStrip <= row.y_width) {
      add_strip<kTaps, kStride, false>(row, first, sums);
    } else {
      add_strip<kTaps, kStride, true>(row, first, sums);
    }
  }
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
