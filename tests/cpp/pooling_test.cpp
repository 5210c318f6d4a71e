#include <cmath>
#include "ir/windows.h"
#include "random_inputs.h"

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

TEST(Pooling, RunsAlongTheRowsOfAnyDType) {
  for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
    Case test(seed);
    const int64_t taps = test.pick(1, 4);
    const Sizes pads{test.pick(0, 1), test.pick(0, taps / 2)};
    Attributes window = attributes_of({{test.pick(1, 2), test.pick(1, 3)}, {1, test.pick(1, 2)}, pads, pads})
                            .with("kernel", Shape{2, taps})
                            .with("ceil", flag(test.coin()))
                            .with("count_padding", flag(test.coin()));
    if (test.pick(0, 4) == 0) window = {{"adaptive", Shape{2, test.pick({1, 17, 40})}}};
    const Sizes shape{2, test.pick(1, 3), test.pick(2, 6), test.pick({8, 35, 80, 101})};
    const Value x = test.input(awkward_numbers(test, shape, any_dtype(test)));
    std::vector results{test.graph.add(Op::MaxPool, {x}, window), test.graph.add(Op::MaxPoolIndex, {x}, window)};
    EXPECT_TRUE(test.expect_match(results, 0).contains("pool_planes"));
    if (!is_floating(x.dtype())) continue;
    const Value dy = test.input(test.whole_numbers(evaluate(results[0].shape(), {}), x.dtype()));
    test.expect_match({test.graph.add(Op::AvgPool, {x}, window), test.graph.add(Op::MaxPoolGrad, {x, dy}, window),
                       test.graph.add(Op::AvgPoolGrad, {dy}, window.with("size", x.shape().without_first(2)))},
                      1e-6);
  }
}

}  // namespace
}  // namespace kiln::testing
