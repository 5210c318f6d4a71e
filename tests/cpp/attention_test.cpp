#include <cmath>
#include "harness.h"

namespace kiln::testing {
namespace {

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

TEST(Attention, OverACacheMatchesTheReference) {
  for (int seed = 0; seed < 40; ++seed) {
    Case test(seed);
    const int64_t queries = test.pick({1, 1, 4, 5, 30});
    const int64_t length = queries + test.pick(0, 50);
    const int64_t depth = test.pick({3, 16, 40});
    const int64_t groups = test.pick(1, 3);
    const int64_t repeats = test.pick(1, 3);
    const int64_t start = test.pick(0, length - queries);
    std::vector operands{test.input(test.reals({2, groups * repeats, queries, depth}))};
    for (const char* name : {"keys", "values"}) {
      test.state[name].value = test.reals({2, groups, length, depth});
      const Value cache = test.graph.read_state(name, {DType::Float32, {2, groups, length, depth}});
      const Value filled = update_slice(cache, test.input(test.reals({2, groups, queries, depth})), 2, start);
      test.graph.state_writes[name] = filled.id();
      operands.push_back(reshape(broadcast(unsqueeze(filled, 2), {2, groups, repeats, length, depth}),
                                 {2, groups * repeats, length, depth}));
    }
    // A shift below zero leaves the first query nothing to see.
    const Value last_seen = unsqueeze(iota(test.graph, queries), 1) + Dim(test.coin() ? start : -1);
    const Value bias = test.input(test.reals({test.pick(1, 2), test.coin() ? groups * repeats : 1, queries, length}));
    operands.push_back(where(iota(test.graph, length) <= last_seen, bias, test.coin() ? -HUGE_VAL : -3.4e38));
    const Value result = test.graph.add(Op::Attention, operands, {{"scale", 0.3}, {"causal", flag(false)}});
    EXPECT_TRUE(test.expect_match({result}, 1e-5).contains("cached_attention")) << seed;
  }
}

TEST(WrittenAttention, BecomesOneStepAndKeepsItsNaN) {
  for (int seed = 0; seed < 40; ++seed) {
    Case test(seed);
    const int64_t keys = test.pick({5, 49});
    const auto heads = [&](int64_t rows) { return test.input(test.reals({4, 3, rows, 20}, 1)); };
    Value scores = matmul(heads(9), transpose(heads(keys)));
    if (test.coin()) scores = scores * (test.coin() ? 0.3 : -0.3);
    const Tensor bias = test.reals({1, 3, 9, keys});
    if (test.coin()) std::fill_n(bias.data<float>(), keys, -INFINITY);
    if (test.coin()) scores = test.input(bias) + scores;
    if (test.coin())
      scores = reshape(reshape(scores, {2, 2, 3, 9, keys}) + test.input(test.reals({2, 1, 9, keys})), scores.shape());
    if (test.coin()) scores = scores / 4;
    const Value weights = along(Op::Softmax, scores, -1, {{"safe", flag(test.coin())}});
    EXPECT_TRUE(test.expect_match({matmul(weights, heads(keys))}, 3e-6).contains("attention"));
  }
}

}  // namespace
}  // namespace kiln::testing
