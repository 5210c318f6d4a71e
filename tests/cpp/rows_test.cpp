#include <cmath>

#include "harness.h"
#include "ir/windows.h"

namespace kiln::testing {
namespace {

Attributes random_pool(Case& test, Sizes& shape) {
  Window window;
  Shape kernel;
  for (int64_t axis = test.pick(1, 3); axis > 0; --axis) {
    const int64_t taps = test.pick(1, 4);
    kernel.emplace_back(taps);
    window.stride.push_back(test.pick(1, 3));
    window.dilation.push_back(test.pick({1, 1, 2}));
    window.pad_before.push_back(test.pick(0, taps / 2));
    shape.push_back(taps * window.dilation.back() + test.pick(0, 5));
  }
  window.pad_after = window.pad_before;
  if (test.pick(0, 3) == 0) return {{"adaptive", kernel}};
  return attributes_of(window)
      .with("kernel", kernel)
      .with("ceil", flag(test.coin()))
      .with("count_padding", flag(test.coin()));
}

TEST(Pooling, MatchesOnOddWindows) {
  for (int seed = 0; seed < 150; ++seed) {
    Case test(seed);
    Sizes shape{test.pick(1, 2), test.pick({1, 3, 16, 21, 70})};
    const Attributes attributes = random_pool(test, shape);
    const Value x = test.scrambled_input(shape);
    const Value maxima = test.graph.add(Op::MaxPool, {x}, attributes);
    const Value dy = test.scrambled_input(evaluate(maxima.shape(), {}));
    const Value spread_out =
        test.graph.add(Op::AvgPoolGrad, {dy}, attributes.with("size", Shape(shape.begin() + 2, shape.end())));
    const auto kernels = test.expect_match({maxima, test.graph.add(Op::AvgPool, {x}, attributes),
                                            test.graph.add(Op::MaxPoolGrad, {x, dy}, attributes), spread_out},
                                           1e-6);
    EXPECT_FALSE(kernels.contains("reference"));
  }
}

TEST(Pooling, KeepsANaNInEveryWindowPositionAndLane) {
  constexpr int64_t kChannels = 83;
  for (int64_t position = 0; position < 9; ++position) {
    for (int64_t parity = 0; parity < 2; ++parity) {
      Case test(0);
      const Tensor image = test.whole_numbers({1, kChannels, 3, 3});
      for (int64_t channel = parity; channel < kChannels; channel += 2)
        image.data<float>()[channel * 9 + position] = NAN;
      const Value x = test.input(image);
      const Attributes window = attributes_of({{1, 1}, {1, 1}, {0, 0}, {0, 0}}).with("kernel", Shape{3, 3});
      const Value dy = test.input(test.whole_numbers({1, kChannels, 1, 1}));
      test.expect_match({test.graph.add(Op::MaxPool, {x}, window), test.graph.add(Op::AvgPool, {x}, window),
                         test.graph.add(Op::MaxPoolGrad, {x, dy}, window)},
                        1e-6);
    }
  }
}

std::vector<Value> row_operators(Case& test, Value x, int64_t axis) {
  const Value weight = test.input(test.reals({x.size(-1).constant()}));
  return {along(Op::Softmax, x, axis), along(Op::Softmax, x, axis, {{"safe", flag(true)}}),
          along(Op::LogSoftmax, x, axis), test.graph.add(Op::LayerNorm, {x, weight, weight}, {{"epsilon", 1e-5}})};
}

TEST(Rows, MatchOnOddLengths) {
  for (int seed = 0; seed < 60; ++seed) {
    Case test(seed);
    const Value x = test.scrambled_input({test.pick(1, 4), test.pick(1, 35), test.pick({1, 2, 15, 16, 17, 67, 197})});
    test.expect_match(row_operators(test, x * 3.7, test.pick(0, 2)), 2e-6);
  }
}

TEST(Rows, LayerNormGradientMatchesItsExpansion) {
  for (int seed = 0; seed < 30; ++seed) {
    Case test(seed);
    const Sizes shape{test.pick(1, 4), test.pick(1, 9), test.pick({7, 15, 16, 17, 67, 197})};
    const std::vector operands{test.scrambled_input(shape), test.input(test.reals({shape[2]})),
                               test.scrambled_input(shape)};
    EXPECT_TRUE(test.expect_match({test.graph.add(Op::LayerNormGrad, operands, {{"epsilon", 1e-5}})}, 5e-6)
                    .contains("layer_norm_gradient_rows"));
  }
}

TEST(Rows, KeepANaNOrAnInfinityInEveryLane) {
  constexpr int64_t kLength = 37;
  for (float odd : {NAN, INFINITY, -INFINITY}) {
    Case test(0);
    const Tensor rows = test.reals({kLength + 2, kLength});
    for (int64_t i = 0; i < kLength; ++i)
      rows.data<float>()[i * kLength + i] = rows.data<float>()[kLength * kLength + i] = odd;
    test.expect_match(row_operators(test, test.input(rows), 1), 2e-6);
  }
}

TEST(Attention, MatchesWithMasksAndOddSizes) {
  for (int seed = 0; seed < 80; ++seed) {
    Case test(seed);
    const int64_t heads = test.pick(1, 3);
    const int64_t queries = test.pick({1, 5, 25, 70});
    const int64_t keys = test.pick({1, 7, 16, 33, 90});
    const int64_t depth = test.pick({1, 8, 19, 64});
    std::vector<Value> operands{test.scrambled_input({2, heads, queries, depth}),
                                test.scrambled_input({2, heads, keys, depth}),
                                test.scrambled_input({2, heads, keys, test.pick({3, 16, 70})})};
    if (test.coin()) {
      const Value mask =
          test.scrambled_input({test.pick(1, 2), 1, test.coin() ? queries : 1, test.pick(0, 3) > 0 ? keys : 1});
      operands.push_back(where(mask > 0, mask, -HUGE_VAL));
    }
    test.expect_match({test.graph.add(Op::Attention, operands, {{"scale", 0.1}, {"causal", flag(test.coin())}})}, 3e-6);
  }
}

TEST(Attention, GoesOnFromOneTileOfKeysToTheNext) {
  for (int seed = 0; seed < 8; ++seed) {
    Case test(seed);
    const int64_t keys = kernels::l2_floats() / 512 + test.pick(130, 200);
    const int64_t queries = seed % 2 == 0 ? 30 : 300;
    std::vector operands{test.input(test.reals({queries, 250})), test.input(test.reals({keys, 250})),
                         test.input(test.reals({keys, 7}))};
    // Some queries see nothing in the first tiles, or at all.
    const Value first_seen = test.input(test.whole_numbers({queries, 1})) * (static_cast<double>(keys) / 2);
    const Value positions = seed % 4 < 2 ? cast(iota(test.graph, keys), DType::Float32) : full_like(first_seen, 0);
    if (seed >= 2) operands.push_back(where(positions < first_seen, -HUGE_VAL, full_like(first_seen, 0.5)));
    const Attributes settings{{"scale", 0.02}, {"causal", flag(seed % 2 == 1)}};
    test.sets = test.sets.last(2);
    test.expect_match(
        {test.graph.add(Op::Attention, operands, settings), test.graph.add(Op::AttentionLogSum, operands, settings)},
        1e-5);
  }
}

TEST(Attention, GradientsMatchTheirExpansion) {
  for (int seed = 0; seed < 40; ++seed) {
    Case test(seed);
    const int64_t heads = test.pick(1, 3);
    const int64_t queries = test.pick({1, 5, 25, 70});
    const int64_t keys = test.pick({2, 7, 16, 33, 90});
    const int64_t depth = test.pick({1, 8, 19, 64});
    const int64_t value_depth = test.pick({3, 16, 70});
    std::vector<Value> operands{test.scrambled_input({heads, queries, depth}),
                                test.scrambled_input({heads, keys, depth}),
                                test.scrambled_input({heads, keys, value_depth})};
    if (test.coin()) operands.push_back(test.scrambled_input({1, queries, keys}));
    operands.push_back(test.scrambled_input({heads, queries, value_depth}));
    const Attributes settings{{"scale", 0.02}, {"causal", flag(queries > 1 && test.coin())}};
    const auto gradient = [&](int64_t of) {
      return test.graph.add(Op::AttentionGrad, operands, settings.with("of", of));
    };
    EXPECT_TRUE(test.expect_match({gradient(0), gradient(1), gradient(2)}, 2e-5).contains("attention_gradient"));
  }
}

TEST(Attention, KeepsANaNInEveryKey) {
  for (int64_t key = 0; key < 35; ++key) {
    Case test(0);
    const Tensor keys = test.reals({2, 35, 8});
    keys.data<float>()[key * 8 + key % 8] = NAN;
    const std::vector operands{test.input(test.reals({2, 3, 8})), test.input(keys), test.input(test.reals({2, 35, 8}))};
    test.expect_match({test.graph.add(Op::Attention, operands, {{"scale", 0.3}})}, 3e-6);
  }
}

}  // namespace
}  // namespace kiln::testing
