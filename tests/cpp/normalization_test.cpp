// Softmax and layer normalisation.
#include <cmath>
#include "random_inputs.h"

namespace kiln::testing {
namespace {

std::vector<Value> row_operators(Case& test, Value x, int64_t axis) {
  const Value weight = test.input(test.reals({x.size(-1).constant()}));
  return {along(Op::Softmax, x, axis), along(Op::Softmax, x, axis, {{"safe", flag(true)}}),
          along(Op::LogSoftmax, x, axis), test.graph.add(Op::LayerNorm, {x, weight, weight}, {{"epsilon", 1e-5}})};
}

TEST(Normalization, MatchesOnOddLengths) {
  for (int seed = 0; seed < 60; ++seed) {
    Case test(seed);
    const Value x = test.scrambled_input({test.pick(1, 4), test.pick(1, 35), test.pick({1, 2, 15, 16, 17, 67, 197})});
    test.expect_match(row_operators(test, x * 3.7, test.pick(0, 2)), 2e-6);
  }
}

TEST(Normalization, LayerNormGradientMatchesItsExpansion) {
  for (int seed = 0; seed < 30; ++seed) {
    Case test(seed);
    const Sizes shape{test.pick(1, 4), test.pick(1, 9), test.pick({7, 15, 16, 17, 67, 197})};
    const std::vector operands{test.scrambled_input(shape), test.input(test.reals({shape[2]})),
                               test.scrambled_input(shape)};
    EXPECT_TRUE(test.expect_match({test.graph.add(Op::LayerNormGrad, operands, {{"epsilon", 1e-5}})}, 5e-6)
                    .contains("layer_norm_gradient_rows"));
  }
}

TEST(Normalization, KeepsANaNOrAnInfinityInEveryLane) {
  constexpr int64_t kLength = 37;
  for (float odd : {NAN, INFINITY, -INFINITY}) {
    Case test(0);
    const Tensor rows = test.reals({kLength + 2, kLength});
    for (int64_t i = 0; i < kLength; ++i)
      rows.data<float>()[i * kLength + i] = rows.data<float>()[kLength * kLength + i] = odd;
    test.expect_match(row_operators(test, test.input(rows), 1), 2e-6);
  }
}

TEST(Softmax, RunsAcrossColumnsWithAnyValues) {
  for (int seed = 0; seed < 30 && !HasFailure(); ++seed) {
    Case test(seed);
    const int64_t length = test.pick({2, 21, 1100});
    const Sizes shape{test.pick(1, 2), length, test.pick({8, 19, length > 100 ? 40 : 700})};
    const Value x = test.input(awkward_numbers(test, shape, DType::Float32));
    const Value masked = where(spread(equal(iota(test.graph, shape[2]), 3), 2, 3), -HUGE_VAL, x);
    EXPECT_TRUE(test.expect_match({along(Op::Softmax, x, 1), along(Op::LogSoftmax, masked, 1),
                                   along(Op::Softmax, masked, 1, {{"safe", flag(true)}})},
                                  1e-5)
                    .contains("softmax_columns"));
  }
}

}  // namespace
}  // namespace kiln::testing
