// Depthwise convolution and pooling, with a vector running across the channels.
#include "kernels/simd/functions.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// Eight sums hide the FMA latency, and leave room for seven weights in sixteen registers.
constexpr int kStrip = 8;

KILN_INLINE void store_strip(const DepthwiseRow& row, int64_t first, int64_t count, int64_t channel,
                             Vec (&sums)[kStrip]) {
  const Part part(row.channels - channel);
  KILN_UNROLL
  for (int i = 0; i < kStrip; ++i) {
    const int64_t offset = (first + i) * row.y_stride + channel;
    if (i < count) part.store(row.y + offset, finish(sums[i], row.epilogue, channel, offset, part));
  }
}

// Each input vector is loaded once and feeds every result of the strip that reads it.
template <int kTaps, int kStride, bool kAtEdge>
KILN_INLINE void convolve_strip(const DepthwiseRow& row, int64_t first) {
  constexpr int kSpan = (kStrip - 1) * kStride + kTaps;
  const int64_t left = first * kStride - row.pad;
  uint32_t inside = 0;
  for (int i = 0; kAtEdge && i < kSpan; ++i) inside |= left + i >= 0 && left + i < row.width ? 1U << i : 0;
  for (int64_t channel = 0; channel < row.channels; channel += kLanes) {
    const Part part(row.channels - channel);
    Vec sums[kStrip] = {};
    for (int64_t line = 0; line < row.tap_rows; ++line) {
      Vec weights[kTaps];
      KILN_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        weights[tap] =
            part.load(row.weights.first + line * row.weights.row_stride + tap * row.weights.column_stride + channel);
      }
      int64_t at = line * row.x.row_stride + left * row.x.column_stride + channel;
      KILN_UNROLL
      for (int i = 0; i < kSpan; ++i, at += row.x.column_stride) {
        if (kAtEdge && (inside >> i & 1) == 0) continue;
        const Vec x = part.load(row.x.first + at);
        KILN_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          if (i >= tap && (i - tap) % kStride == 0 && (i - tap) / kStride < kStrip)
            sums[(i - tap) / kStride] += x * weights[tap];
        }
      }
    }
    store_strip(row, first, kAtEdge ? row.y_width - first : kStrip, channel, sums);
  }
}

KILN_INLINE void activate_strip(const DepthwiseRow& row, int64_t first) {
  if (!runs_after_store(row.epilogue.activation)) return;
  const int64_t count = smaller(kStrip, row.y_width - first);
  const int64_t runs = row.y_stride == row.channels ? 1 : count;
  for (int64_t i = 0; i < runs; ++i) {
    activate(row.epilogue.activation, row.y + (first + i) * row.y_stride, row.channels * count / runs);
  }
}

template <int kTaps, int kStride>
void convolve_row(const DepthwiseRow& request) {
  const DepthwiseRow row = request;
  for (int64_t first = 0; first < row.y_width; first += kStrip) {
    const int64_t left = first * kStride - row.pad;
    if (left >= 0 && left + int64_t{kStrip - 1} * kStride + kTaps <= row.width && first + kStrip <= row.y_width) {
      convolve_strip<kTaps, kStride, false>(row, first);
    } else {
      convolve_strip<kTaps, kStride, true>(row, first);
    }
    activate_strip(row, first);
  }
}

void convolve_any_row(const DepthwiseRow& request) {
  const DepthwiseRow row = request;
  for (int64_t first = 0; first < row.y_width; first += kStrip) {
    for (int64_t channel = 0; channel < row.channels; channel += kLanes) {
      const Part part(row.channels - channel);
      Vec sums[kStrip] = {};
      for (int64_t line = 0; line < row.tap_rows; ++line) {
        const float* x = row.x.first + line * row.x.row_stride + channel;
        for (int64_t tap = 0; tap < row.tap_columns; ++tap) {
          const Vec weight =
              part.load(row.weights.first + line * row.weights.row_stride + tap * row.weights.column_stride + channel);
          KILN_UNROLL
          for (int i = 0; i < kStrip; ++i) {
            const int64_t column = (first + i) * row.stride + tap * row.dilation - row.pad;
            if (column >= 0 && column < row.width) sums[i] += weight * part.load(x + column * row.x.column_stride);
          }
        }
      }
      store_strip(row, first, row.y_width - first, channel, sums);
    }
    activate_strip(row, first);
  }
}

void depthwise_row(const DepthwiseRow& row) {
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

template <bool kMaximum, int kVectors>
KILN_INLINE void pool_channels(const PoolRow& row, const PoolSpan& span, int64_t channel, Part last, float* y) {
  Vec totals[kVectors];
  for (Vec& total : totals) total = splat(kMaximum ? -kInfinity : 0);
  for (int64_t line = 0; line < row.line_count; ++line) {
    const float* x = row.x + row.lines[line] + span.first * row.channels + channel;
    for (int64_t i = 0; i < span.count; ++i) {
      KILN_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        const Vec value = last.load(x + i * span.step * row.channels + v * kLanes);
        totals[v] = kMaximum ? maximum(totals[v], value) : totals[v] + value;
      }
    }
  }
  const float divisor = row.divisor * static_cast<float>(span.divisor);
  KILN_UNROLL
  for (int64_t v = 0; v < kVectors; ++v)
    last.store(y + channel + v * kLanes, kMaximum ? totals[v] : totals[v] / divisor);
}

template <bool kMaximum>
void pool_row(const PoolRow& request) {
  constexpr int64_t kChains = 4;  // independent totals, to hide latency
  const PoolRow row = request;
  for (int64_t pixel = 0; pixel < row.span_count; ++pixel) {
    const PoolSpan span = row.spans[pixel];
    float* y = row.y + pixel * row.channels;
    int64_t channel = 0;
    for (; channel + kChains * kLanes <= row.channels; channel += kChains * kLanes) {
      pool_channels<kMaximum, kChains>(row, span, channel, Part(kLanes), y);
    }
    for (; channel < row.channels; channel += kLanes) {
      pool_channels<kMaximum, 1>(row, span, channel, Part(row.channels - channel), y);
    }
  }
}

}  // namespace

void add_window_kernels(Microkernels& table) {
  table.depthwise_row = depthwise_row;
  table.max_pool_row = pool_row<true>;
  table.average_pool_row = pool_row<false>;
}

}  // namespace kiln::kernels::KILN_ISA
