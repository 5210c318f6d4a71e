// Layer, RMS and group normalisation of contiguous rows.
#include "kernels/simd/table.h"
#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// A row's statistics. Its mean is `rough_mean + correction`, kept apart so that a large offset costs no accuracy.
struct Moments {
  float rough_mean;
  float correction;
  float inverse_deviation;

  KILN_INLINE Vec normal(Vec x) const { return (x - rough_mean - correction) * inverse_deviation; }
};

// Several rows at once, since each is a chain of sums that wait for one another.
template <int kRows>
KILN_INLINE void find_moments(const float* x, int64_t length, float epsilon, Moments (&moments)[kRows]) {
  const float share = 1 / static_cast<float>(length);
  float totals[kRows];
  sum_along(length, totals, [&](int64_t i, Part part, Vec* sums) {
    KILN_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row] += part.load(x + row * length + i);
  });
  KILN_UNROLL
  for (int row = 0; row < kRows; ++row) moments[row].rough_mean = totals[row] * share;
  float errors_and_squares[2 * kRows];
  sum_along(length, errors_and_squares, [&](int64_t i, Part part, Vec* sums) {
    KILN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      __builtin_prefetch(x + (kRows + row) * length + i);
      const Vec centred = part.keep(part.load(x + row * length + i) - moments[row].rough_mean, 0);
      sums[row] += centred;
      sums[kRows + row] += centred * centred;
    }
  });
  KILN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const float correction = moments[row].correction = errors_and_squares[row] * share;
    const float variance = errors_and_squares[kRows + row] * share - correction * correction;
    moments[row].inverse_deviation = 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + epsilon);
  }
}

template <int kRows>
KILN_INLINE void normalize_some(const LayerNormRows& block, int64_t first) {
  const float* x = block.x + first * block.length;
  float* y = block.y + first * block.length;
  Moments moments[kRows];
  find_moments(x, block.length, block.epsilon, moments);
  for_each_vector(block.length, [&](int64_t i, Part part) {
    const Vec weight = part.load(block.weight + i);
    const Vec bias = part.load(block.bias + i);
    Vec results[kRows];
    KILN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      __builtin_prefetch(y + (kRows + row) * block.length + i);
      results[row] = moments[row].normal(part.load(x + row * block.length + i)) * weight + bias;
    }
    KILN_UNROLL
    for (int row = 0; row < kRows; ++row) part.store(y + row * block.length + i, results[row]);
  });
}

[[gnu::flatten]] void layer_norm_rows(const LayerNormRows& request) {
  constexpr int kTogether = 4;
  const LayerNormRows block = request;
  int64_t row = 0;
  for (; row + kTogether <= block.rows; row += kTogether) normalize_some<kTogether>(block, row);
  for (; row < block.rows; ++row) normalize_some<1>(block, row);
}

[[gnu::flatten]] void rms_norm_rows(const LayerNormRows& request) {
  const LayerNormRows block = request;
  for (int64_t row = 0; row < block.rows; ++row) {
    const float* x = block.x + row * block.length;
    float* y = block.y + row * block.length;
    float squares[1];
    sum_along(block.length, squares,
              [&](int64_t i, Part part, Vec* sums) { sums[0] += part.load(x + i) * part.load(x + i); });
    const float factor = 1 / __builtin_sqrtf(squares[0] / static_cast<float>(block.length) + block.epsilon);
    for_each_vector(block.length, [&](int64_t i, Part part) {
      part.store(y + i, part.load(x + i) * factor * part.load(block.weight + i));
    });
  }
}

[[gnu::flatten]] void layer_norm_gradient_row(const LayerNormGradientRow& request) {
  const LayerNormGradientRow row = request;
  Moments found[1];
  find_moments(row.x, row.length, row.epsilon, found);
  const Moments moments = found[0];
  float totals[2];
  sum_along(row.length, totals, [&](int64_t i, Part part, Vec* sums) {
    const Vec gradient = part.load(row.dy + i) * part.load(row.weight + i);
    sums[0] += gradient;
    sums[1] += gradient * part.keep(moments.normal(part.load(row.x + i)), 0);
  });
  const float mean = totals[0] / static_cast<float>(row.length);
  const float projection = totals[1] / static_cast<float>(row.length);
  for_each_vector(row.length, [&](int64_t i, Part part) {
    const Vec gradient = part.load(row.dy + i) * part.load(row.weight + i);
    part.store(row.dx + i,
               (gradient - mean - moments.normal(part.load(row.x + i)) * projection) * moments.inverse_deviation);
  });
}

// Both sums come from one pass, about the mean of a sixteenth of the group, so that a large mean cancels first.
[[gnu::flatten]] void normalize_group(const ChannelGroup& request) {
  const ChannelGroup group = request;
  const int64_t length = group.channels * group.pixels;
  const int64_t some = (length + 15) / 16;
  float rough[1];
  sum_along(some, rough, [&](int64_t i, Part part, Vec* sums) { sums[0] += part.load(group.x + i); });
  const float origin = rough[0] / static_cast<float>(some);
  // Two halves at once, since each sum is a chain of additions that wait for one another.
  const int64_t half = length / 2;
  float totals[4];
  sum_along(half, totals, [&](int64_t i, Part part, Vec* sums) {
    KILN_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Vec centred = part.keep(part.load(group.x + side * half + i) - origin, 0);
      sums[side] += centred;
      sums[2 + side] += centred * centred;
    }
  });
  const float odd = length % 2 != 0 ? group.x[length - 1] - origin : 0;
  const float offset = (totals[0] + totals[1] + odd) / static_cast<float>(length);
  const float variance = (totals[2] + totals[3] + odd * odd) / static_cast<float>(length) - offset * offset;
  const float inverse_deviation = 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + group.epsilon);
  for (int64_t channel = 0; channel < group.channels; ++channel) {
    const float factor = inverse_deviation * group.weights[channel];
    const float* x = group.x + channel * group.pixels;
    float* y = group.y + channel * group.pixels;
    const float bias = group.biases[channel];
    for_each_vector(group.pixels, [&](int64_t i, Part part) {
      part.store(y + i, (part.load(x + i) - origin - offset) * factor + bias);
    });
  }
}

}  // namespace

void add_norm_kernels(Microkernels& table) {
  table.layer_norm_rows = layer_norm_rows;
  table.rms_norm_rows = rms_norm_rows;
  table.layer_norm_gradient_row = layer_norm_gradient_row;
  table.normalize_group = normalize_group;
}

}  // namespace kiln::kernels::KILN_ISA
