// Kernels that normalise one contiguous row.
#include "kernels/simd/functions.h"

namespace kiln::kernels::KILN_ISA {
namespace {

[[gnu::flatten]] void softmax_row(const SoftmaxRow& request) {
  const SoftmaxRow row = request;
  // This maximum may drop a NaN, which the sum then picks up.
  Vec tops = splat(-kInfinity);
  for_each_vector(row.length, [&](int64_t i, Part part) {
    Vec x = part.load(row.x + i) * row.scale;
    if (row.mask != nullptr) x += part.load(row.mask + i);
    part.store(row.y + i, x);
    tops = at_least(tops, part.keep(x, -kInfinity));
  });
  float top = fold_lanes(tops, [](Vec a, Vec b) { return at_least(a, b); });
  const bool all_masked = row.kind == SoftmaxKind::Safe && top == -kInfinity;
  if (all_masked) top = 0;
  Vec sums{};
  for_each_vector(row.length, [&](int64_t i, Part part) {
    const Vec weight = exponential_term(part.load(row.y + i) - top);
    if (row.kind != SoftmaxKind::Log) part.store(row.y + i, weight);
    sums += part.keep(weight, 0);
  });
  const float sum = sum_of_lanes(sums);
  if (row.kind == SoftmaxKind::Log) {
    const float shift = __builtin_logf(sum);
    for_each_vector(row.length,
                    [&](int64_t i, Part part) { part.store(row.y + i, part.load(row.y + i) - top - shift); });
  } else {
    const float factor = all_masked ? sum : 1 / sum;
    for_each_vector(row.length, [&](int64_t i, Part part) { part.store(row.y + i, part.load(row.y + i) * factor); });
  }
}

// Each pass covers all the rows, so that one row's reduction hides behind the next row's work.
[[gnu::flatten]] void exponentiate_scores(const ScoreRows& request) {
  const ScoreRows block = request;
  const auto length_of = [&](int64_t row) { return smaller(block.length + row, block.most); };
  for (int64_t row = 0; row < block.rows; ++row) {
    float* scores = block.scores.first + row * block.scores.stride;
    const float* mask = block.mask.first + (block.mask.first != nullptr ? row * block.mask.stride : 0);
    Vec tops = splat(-kInfinity);
    for_each_vector(length_of(row), [&](int64_t i, Part part) {
      const Vec scaled = load(scores + i) * block.scale;
      const Vec x = part.keep(mask != nullptr ? scaled + part.load(mask + i) : scaled, -kInfinity);
      store(scores + i, x);
      tops = at_least(tops, x);
    });
    const float top = fold_lanes(tops, [](Vec a, Vec b) { return at_least(a, b); });
    block.factors[row] = top == -kInfinity ? 0 : top;
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    float* scores = block.scores.first + row * block.scores.stride;
    const Vec top = splat(block.factors[row]);
    Vec sums{};
    int64_t i = 0;
    for (const int64_t length = length_of(row); i < length; i += kLanes) {
      const Vec weights = decay(load(scores + i) - top);
      store(scores + i, weights);
      sums += weights;
    }
    for (; i < length_of(block.rows - 1); i += kLanes) store(scores + i, Vec{});
    const float sum = sum_of_lanes(sums);
    block.factors[row] = sum == 0 ? 0 : 1 / sum;
  }
}

// A row's statistics. Its mean is `rough_mean + correction`, kept apart so that a large offset costs no accuracy.
struct Moments {
  float rough_mean;
  float correction;
  float inverse_deviation;

  KILN_INLINE Vec normal(Vec x) const { return (x - rough_mean - correction) * inverse_deviation; }
};

KILN_INLINE Moments moments_of(const float* x, int64_t length, float epsilon) {
  const float share = 1 / static_cast<float>(length);
  Vec sums{};
  for_each_vector(length, [&](int64_t i, Part part) { sums += part.load(x + i); });
  const float rough_mean = sum_of_lanes(sums) * share;
  Vec errors{};
  Vec squares{};
  for_each_vector(length, [&](int64_t i, Part part) {
    const Vec centred = part.keep(part.load(x + i) - rough_mean, 0);
    errors += centred;
    squares += centred * centred;
  });
  const float correction = sum_of_lanes(errors) * share;
  const float variance = sum_of_lanes(squares) * share - correction * correction;
  return {rough_mean, correction, 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + epsilon)};
}

[[gnu::flatten]] void layer_norm_row(const LayerNormRow& request) {
  const LayerNormRow row = request;
  const Moments moments = moments_of(row.x, row.length, row.epsilon);
  for_each_vector(row.length, [&](int64_t i, Part part) {
    part.store(row.y + i, moments.normal(part.load(row.x + i)) * part.load(row.weight + i) + part.load(row.bias + i));
  });
}

[[gnu::flatten]] void softmax_gradient_row(const float* y, float* gradient, int64_t length, float scale) {
  Vec sums{};
  for_each_vector(length, [&](int64_t i, Part part) { sums += part.load(y + i) * part.load(gradient + i); });
  const float mean = sum_of_lanes(sums);
  for_each_vector(length, [&](int64_t i, Part part) {
    part.store(gradient + i, (part.load(gradient + i) - mean) * part.load(y + i) * scale);
  });
}

[[gnu::flatten]] void layer_norm_gradient_row(const LayerNormGradientRow& request) {
  const LayerNormGradientRow row = request;
  const Moments moments = moments_of(row.x, row.length, row.epsilon);
  Vec sums{};
  Vec projections{};
  for_each_vector(row.length, [&](int64_t i, Part part) {
    const Vec gradient = part.load(row.dy + i) * part.load(row.weight + i);
    sums += gradient;
    projections += gradient * part.keep(moments.normal(part.load(row.x + i)), 0);
  });
  const float mean = sum_of_lanes(sums) / static_cast<float>(row.length);
  const float projection = sum_of_lanes(projections) / static_cast<float>(row.length);
  for_each_vector(row.length, [&](int64_t i, Part part) {
    const Vec gradient = part.load(row.dy + i) * part.load(row.weight + i);
    part.store(row.dx + i,
               (gradient - mean - moments.normal(part.load(row.x + i)) * projection) * moments.inverse_deviation);
  });
}

}  // namespace

void add_row_kernels(Microkernels& table) {
  table.softmax_row = softmax_row;
  table.exponentiate_scores = exponentiate_scores;
  table.layer_norm_row = layer_norm_row;
  table.softmax_gradient_row = softmax_gradient_row;
  table.layer_norm_gradient_row = layer_norm_gradient_row;
}

}  // namespace kiln::kernels::KILN_ISA
