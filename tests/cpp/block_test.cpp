// What the engine makes of the patterns in image models.

#include "harness.h"

namespace kiln::testing {
namespace {

Value conv(Case& test, Value x, int64_t outputs, int64_t taps, int64_t stride = 1, int64_t groups = 1,
           int64_t pad = -1) {
  pad = pad < 0 ? taps / 2 : pad;
  const Value weights = constant(test.graph, test.reals({outputs, x.size(1).constant() / groups, taps, taps}, 0.3));
  const Value y = test.graph.add(Op::Conv, {x, weights}, square_window(stride, pad, groups));
  return y + spread(constant(test.graph, test.reals({outputs})), 1, 4);
}

Value activated(Case& test, Value x) { return test.coin() ? clamp(x, 0, 6) : unary(Op::Silu, x); }

TEST(Blocks, MatchLayerByLayerResults) {
  int whole = 0;
  for (int seed = 0; seed < 120; ++seed) {
    Case test(seed);
    const int64_t channels = test.pick({3, 8, 20});
    const int64_t wide = test.pick({8, 33, 72, 130});
    const Value x =
        test.scrambled_input({test.pick({1, 1, 3}), channels, test.pick({7, 14, 41}), test.pick({7, 9, 30})});
    Value y = activated(test, channels == 3 ? conv(test, x, wide, 3, test.pick(1, 2)) : conv(test, x, wide, 1));
    std::vector<Value> outputs;
    if (test.pick(0, 3) == 0) outputs.push_back(y);
    const int64_t taps = test.pick({3, 3, 4, 5});
    y = activated(test, conv(test, y, wide, taps, test.pick({1, 1, 2, 3}), wide, test.pick({1, taps / 2})));
    if (test.coin()) y = y * sigmoid(mean(y, {2, 3}));
    y = conv(test, y, test.pick({channels, 70}), 1);
    outputs.push_back(y.shape() == x.shape() ? y + x : y);
    const std::set<std::string> kernels = test.expect_match(outputs, 3e-6);
    whole += std::ranges::any_of(kernels, [](const std::string& name) { return name.starts_with("block_"); }) ? 1 : 0;
  }
  EXPECT_GT(whole, 80);
}

TEST(Blocks, NarrowGroupsShareAVector) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 60; ++seed) {
    Case test(seed);
    const int64_t width = test.pick({2, 4, 8, 16});
    const int64_t groups = test.pick({2, 3, 9});
    const int64_t stride = test.pick(1, 2);
    const Attributes window = square_window(stride, 1, groups);
    const Shape size{test.pick(1, 9), test.pick({1, 7, 23})};
    const Value x = test.scrambled_input({2, groups * width, size[0].constant(), size[1].constant()});
    const Value weights = test.weights({groups * width, width, 3, 3});
    const Value y = test.graph.add(Op::Conv, {x, weights}, window);
    const Value dx = test.graph.add(Op::ConvTranspose, {test.scrambled_input(evaluate(y.shape(), {})), weights},
                                    window.with("size", size));
    kernels.merge(test.expect_match({test.with_epilogue(y, 1), dx}, 0));
  }
  EXPECT_TRUE(kernels.contains("narrow_groups"));
}

TEST(Concatenation, PartsAreMadeInPlace) {
  Case test(0);
  std::vector<Value> features{conv(test, test.scrambled_input({2, 3, 9, 9}), 20, 3)};
  for (int layer = 0; layer < 3; ++layer) features.push_back(conv(test, clamp(concat(features, 1), 0, 6), 7, 3));
  const Value inner = concat({conv(test, features[1], 5, 1), tanh(features[2])}, 1);
  const Value whole = concat({concat(features, 1), inner}, 1);
  EXPECT_FALSE(test.expect_match({sum(whole * whole, {2, 3})}, 3e-6).contains("copy"));
}

TEST(Concatenation, AnyMixOfSharedPartsIsRight) {
  for (int seed = 0; seed < 150; ++seed) {
    Case test(seed);
    std::vector<Value> values{test.scrambled_input({2, 5, 3, 4})};
    const auto any = [&] { return values[test.pick(0, std::ssize(values) - 1)]; };
    for (int step = 0; step < 10; ++step) {
      const Value a = any();
      const Value b = any();
      const int64_t kind = test.pick(0, 4);
      const int64_t axis = a.shape() == b.shape() ? test.pick(0, 3) : 1;
      const bool joins = a.size(0) == b.size(0) && a.size(2) == b.size(2) && a.size(3) == b.size(3);
      if (kind == 0) values.push_back(conv(test, a, 5, test.pick({1, 3})));
      if (kind == 1) values.push_back(a.shape() == b.shape() ? a + b : a * 2);
      if (kind > 1 && joins && a.size(1).constant() < 40)
        values.push_back(concat(kind == 2 ? std::vector{a, b, a} : std::vector{a, b}, axis));
    }
    test.expect_match({any(), values.back(), any() + 1}, 3e-6);
  }
}

TEST(Views, DoNotKeepAnEpilogueFromItsLayer) {
  Case test(0);
  const Value x = conv(test, test.scrambled_input({2, 3, 5, 6}), 24, 1);
  const Value rows = permute(x, {0, 2, 3, 1});
  const Value scale = spread(constant(test.graph, test.reals({24})), 1, 4);
  const Value mixed = permute(matmul(rows, constant(test.graph, test.reals({24, 24}))), {0, 3, 1, 2}) + scale + x;
  const Value tokens = permute(reshape(conv(test, mixed, 24, 3, 1, 24), {2, 24, 30}), {0, 2, 1});
  EXPECT_FALSE(test.expect_match({unary(Op::Gelu, tokens)}, 3e-6).contains("fused_loop"));
}

TEST(GroupNorm, KeepsAConvolutionsLayout) {
  for (int64_t groups : {1, 3, 12}) {
    Case test(static_cast<int>(groups));
    const Value x = conv(test, permute(test.input(test.whole_numbers({2, 5, 7, 3})), {0, 3, 1, 2}), 12, 3) + 100;
    const Dim length = 12 / groups * 35;
    const auto row = [&](double value) { return full(test.graph, {DType::Float32, {length}}, value); };
    const Value normal =
        test.graph.add(Op::LayerNorm, {reshape(x, {2, groups, length}), row(1), row(0)}, {{"epsilon", 1e-5}});
    EXPECT_FALSE(test.expect_match({sum(exp(reshape(normal, x.shape())), {2, 3})}, 3e-5).contains("layer_norm_rows"));
  }
}

}  // namespace
}  // namespace kiln::testing
