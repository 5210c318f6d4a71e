// Pooling and the way back through it, with a vector running across the channels.
#include "kernels/simd/table.h"
#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {
namespace {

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

void add_pooling_kernels(Microkernels& table) {
  table.max_pool_row = pool_row<true>;
  table.average_pool_row = pool_row<false>;
  table.max_pool_gradient_row = pool_gradient_row<true>;
  table.average_pool_gradient_row = pool_gradient_row<false>;
}

}  // namespace kiln::kernels::KILN_ISA
