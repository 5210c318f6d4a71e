// Softmax along rows, down columns and over tiles of attention's scores.
#include "kernels/simd/elementary.h"
#include "kernels/simd/functions.h"
#include "kernels/simd/table.h"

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
  float total[1];
  sum_along(row.length, total, [&](int64_t i, Part part, Vec* sums) {
    const Vec weight = exponential_term(part.load(row.y + i) - top);
    if (row.kind != SoftmaxKind::Log) part.store(row.y + i, weight);
    sums[0] += part.keep(weight, 0);
  });
  const float sum = total[0];
  if (row.kind == SoftmaxKind::Log) {
    const float shift = __builtin_logf(sum);
    for_each_vector(row.length,
                    [&](int64_t i, Part part) { part.store(row.y + i, part.load(row.y + i) - top - shift); });
  } else {
    const float factor = all_masked ? sum : 1 / sum;
    for_each_vector(row.length, [&](int64_t i, Part part) { part.store(row.y + i, part.load(row.y + i) * factor); });
  }
}

// The passes work on a dense copy, since rows whose stride is a power of two would evict one another.
[[gnu::flatten]] void softmax_columns(const SoftmaxColumns& request) {
  const SoftmaxColumns block = request;
  const int64_t width = (block.columns + kLanes - 1) / kLanes * kLanes;
  float* tops = block.scratch + block.length * width;
  float* totals = tops + width;
  float* sums = totals + width;
  for (int64_t i = 0; i < width; i += kLanes) {
    store(tops + i, splat(block.kind == SoftmaxKind::Safe ? -__FLT_MAX__ : -kInfinity));
    store(totals + i, Vec{});
    store(sums + i, Vec{});
  }
  for (int64_t row = 0; row < block.length; ++row) {
    for_each_vector(block.columns, [&](int64_t i, Part part) {
      const Vec x = part.load(block.x + row * block.stride + i);
      __builtin_prefetch(block.x + (row + 2) * block.stride + i);
      store(block.scratch + row * width + i, x);
      store(tops + i, at_least(load(tops + i), x));  // it may drop a NaN, which the sum then picks up
    });
  }
  for (int64_t row = 0; row < block.length; ++row) {
    for (int64_t i = 0; i < width; i += kLanes) {
      float* at = block.scratch + row * width + i;
      const Vec shifted = load(at) - load(tops + i);
      const Vec weight = exponential_term(shifted);
      store(at, block.kind == SoftmaxKind::Log ? shifted : weight);
      store(sums + i, load(sums + i) + weight);
    }
    for (int64_t i = 0; (row + 1) % kMaxFloatTerms == 0 && i < width; i += kLanes) {
      store(totals + i, load(totals + i) + load(sums + i));
      store(sums + i, Vec{});
    }
  }
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec total = load(totals + i) + load(sums + i);
    store(totals + i, block.kind == SoftmaxKind::Log ? logarithm(total) : (total == 0 ? total : 1 / total));
  }
  for (int64_t row = 0; row < block.length; ++row) {
    for_each_vector(block.columns, [&](int64_t i, Part part) {
      const Vec x = load(block.scratch + row * width + i);
      __builtin_prefetch(block.y + (row + 2) * block.stride + i);
      part.store(block.y + row * block.stride + i,
                 block.kind == SoftmaxKind::Log ? x - load(totals + i) : x * load(totals + i));
    });
  }
}

// Each pass covers all the rows, so that one row's reduction hides behind the next row's work.
[[gnu::flatten]] void exponentiate_scores(const ScoreRows& request) {
  const ScoreRows block = request;
  const auto length_of = [&](int64_t row) { return smaller(block.length + row, block.most); };
  const bool is_bare = scales_after_maximum(block.scale, block.mask.first != nullptr);
  const float scale = is_bare ? block.scale * kLog2E : kLog2E;
  for (int64_t row = 0; row < block.rows; ++row) {
    float* scores = block.scores.first + row * block.scores.stride;
    const float* mask = block.mask.first + (block.mask.first != nullptr ? row * block.mask.stride : 0);
    const int64_t length = length_of(row);
    Vec tops = splat(block.states[row].top);
    int64_t i = 0;
    for (; is_bare && i + kLanes <= length; i += kLanes) tops = at_least(tops, load(scores + i));
    for (; i < length; i += kLanes) {
      const Part part(length - i);
      const Vec scaled = load(scores + i) * (is_bare ? 1 : block.scale);
      const Vec x = part.keep(mask != nullptr ? scaled + part.load(mask + i) : scaled, -kInfinity);
      store(scores + i, x);
      tops = at_least(tops, x);
    }
    block.factors[row] = fold_lanes(tops, [](Vec a, Vec b) { return at_least(a, b); });
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    float* scores = block.scores.first + row * block.scores.stride;
    const Vec top = splat(block.factors[row] == -kInfinity ? 0 : block.factors[row]);
    double total = 0;
    int64_t i = 0;
    for (const int64_t length = length_of(row); i < length;) {
      Vec sums{};
      for (const int64_t end = smaller(i + kMaxFloatTerms * kLanes, length); i < end; i += kLanes) {
        const Vec weights = decay((load(scores + i) - top) * scale);
        store(scores + i, weights);
        sums += weights;
      }
      total += sum_of_lanes(sums);
    }
    for (; i < length_of(block.rows - 1); i += kLanes) store(scores + i, Vec{});
    SoftmaxState& state = block.states[row];
    const float factor = decay((state.top - top) * scale)[0];
    state = {block.factors[row], state.sum * factor + static_cast<float>(total)};
    block.factors[row] = factor;
  }
}

[[gnu::flatten]] void softmax_gradient_row(const float* y, float* gradient, int64_t length, float scale) {
  float total[1];
  sum_along(length, total,
            [&](int64_t i, Part part, Vec* sums) { sums[0] += part.load(y + i) * part.load(gradient + i); });
  const float mean = total[0];
  for_each_vector(length, [&](int64_t i, Part part) {
    part.store(gradient + i, (part.load(gradient + i) - mean) * part.load(y + i) * scale);
  });
}

}  // namespace

void add_softmax_kernels(Microkernels& table) {
  table.softmax_row = softmax_row;
  table.softmax_columns = softmax_columns;
  table.exponentiate_scores = exponentiate_scores;
  table.softmax_gradient_row = softmax_gradient_row;
}

}  // namespace kiln::kernels::KILN_ISA
