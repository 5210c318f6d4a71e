// Reductions, scans, sorts and searches along any axis, and the loops in float64 and in integers.
#include <cmath>

#include "core/elements.h"
#include "harness.h"
#include "ir/windows.h"

namespace kiln::testing {
namespace {

DType any_dtype(Case& test) {
  constexpr DType kDTypes[] = {DType::Float32, DType::Float32, DType::Float32, DType::Float64, DType::Int64,
                               DType::Int32,   DType::Int8,    DType::UInt8,   DType::Bool};
  return kDTypes[test.pick(0, std::ssize(kDTypes) - 1)];
}

// With many ties or with few, and perhaps special values.
Tensor awkward_numbers(Case& test, const Sizes& shape, DType dtype) {
  const int64_t spread = test.pick({2, 100, 1'000'000'000});
  const int64_t rarity = is_floating(dtype) ? test.pick({0, 0, 8, 3000}) : 0;
  constexpr double kSpecial[] = {NAN, -NAN, HUGE_VAL, -HUGE_VAL, -0.0};
  std::vector<double> values(element_count(shape));
  for (double& value : values) {
    const bool is_special = rarity > 0 && test.pick(1, rarity) == 1;
    value = is_special ? kSpecial[test.pick(0, 4)] : static_cast<double>(test.pick(-spread, spread));
  }
  return tensor_of(dtype, shape, values);
}

// The middle axis is the long one.
Sizes lanes_shape(Case& test, int64_t most_elements) {
  for (;;) {
    Sizes shape{test.pick({1, 1, 2, 5, 600}), test.pick({1, 2, 7, 16, 33, 100, 129, 700, 2500, 20'000}),
                test.pick({1, 1, 1, 3, 16, 21, 530})};
    if (element_count(shape) <= most_elements) return shape;
  }
}

TEST(Reductions, FindExtremesAndTheirPositions) {
  for (int seed = 0; seed < 120 && !HasFailure(); ++seed) {
    Case test(seed);
    const Value x = test.input(awkward_numbers(test, lanes_shape(test, 70'000), any_dtype(test)));
    test.expect_match({reduce(Op::Max, x, {1}), reduce(Op::Min, x, {1}), along(Op::ArgMax, x, 1),
                       along(Op::ArgMin, x, 1), reduce(Op::Max, x, {0, 2}), along(Op::ArgMin, flatten(x), 0)},
                      0);
  }
}

TEST(Reductions, SumsProductsAndTheirScansAreExactOnSmallNumbers) {
  for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
    Case test(seed);
    const DType dtype = any_dtype(test);
    const Value x = test.input(test.whole_numbers(lanes_shape(test, 45'000), dtype));
    const Value factors = is_floating(dtype) ? where(x > 0, full_like(x, 1), -1) : x | full_like(x, 1);
    const auto flipped = [](Value value) { return along(Op::Flip, value, 1); };
    const auto kernels =
        test.expect_match({sum(x, {1}), sum(x * x, {2}), sum(x, {0, 2}), sum(cast(x, DType::Int64), {0, 1}),
                           reduce(Op::Prod, factors, {1}), along(Op::CumSum, x, 1), along(Op::CumProd, factors, 1),
                           flipped(along(Op::CumSum, flipped(x), 1))},
                          0);
    EXPECT_FALSE(kernels.contains("reference"));
  }
}

TEST(Reductions, ManySumsAreExactAlongEitherAxis) {
  for (const Sizes& shape :
       {Sizes{3, 5, 7001}, {40, 3, 100}, {1, 2, 30'000}, {2100, 2, 1}, {30, 90, 67}, {1, 2049, 1100}}) {
    Case test(0);
    const DType dtype = shape[0] % 3 == 0 ? DType::Float64 : DType::Float32;
    const Value x = test.input(test.whole_numbers(shape, dtype));
    for (int64_t axis = shape[1] > 2000 ? 2 : 1; axis < 3; ++axis) {
      const Value centred = x - reduce(Op::Max, x, {axis});
      test.expect_match({sum(centred, {axis}), sum(centred * x, {axis})}, 0);
    }
  }
}

TEST(Reductions, OverNothingGiveTheirIdentities) {
  for (DType dtype : {DType::Float32, DType::Float64, DType::Int32}) {
    Case test(0);
    const Value x = test.input(test.whole_numbers({3, 0, 5}, dtype));
    test.expect_match({sum(x, {1}), reduce(Op::Prod, x, {1}), reduce(Op::Prod, x, {0, 1, 2})}, 0);
  }
}

TEST(Scans, RunningExtremesAndLogarithmsMatchTheirExpansions) {
  for (int seed = 0; seed < 50 && !HasFailure(); ++seed) {
    Case test(seed);
    const Value x = test.input(awkward_numbers(test, lanes_shape(test, 4000), any_dtype(test)));
    test.expect_match({along(Op::CumArgMax, x, 1), along(Op::CumArgMin, x, 1)}, 0);
    if (!is_floating(x.dtype())) continue;
    test.expect_match(
        {along(Op::LogCumSumExp, x, 1), along(Op::Flip, along(Op::LogCumSumExp, along(Op::Flip, x, 1), 1), 1)},
        x.dtype() == DType::Float64 ? 1e-14 : 2e-7);
  }
}

TEST(Sorts, AreStableWholeOrInPart) {
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    Case test(seed);
    const Sizes shape = lanes_shape(test, 20'000);
    const Value x = test.input(awkward_numbers(test, shape, any_dtype(test)));
    const auto sorted = [&] { return along(Op::ArgSort, x, 1, {{"descending", flag(test.coin())}}); };
    const Value numbers = test.input(awkward_numbers(test, {shape[0], 1, shape[2]}, DType::Int64));
    const Value ranks = binary(Op::Rem, abs(numbers), Dim(shape[1]));
    const int64_t count = test.pick(1, std::max<int64_t>(shape[1] / test.pick({1, 8, 100}), 1));
    test.expect_match(
        {sorted(), slice(sorted(), 1, 0, count), slice(sorted(), 1, count / 2, 1), gather(sorted(), ranks, 1)}, 0);
  }
}

TEST(Searches, MatchTheirExpansions) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    Case test(seed);
    const DType dtype = any_dtype(test);
    const int64_t rows = test.pick(1, 3);
    const Value x = test.input(awkward_numbers(test, {rows, test.pick({0, 1, 2, 3, 7, 8, 100})}, dtype));
    const Value values = concat({x, test.input(awkward_numbers(test, {rows, test.pick({1, 6, 500})}, dtype))}, 1);
    const Value mask = test.input(awkward_numbers(test, {test.pick({0, 1, 50, 20'000})}, DType::Int8)) > 0;
    test.expect_match({test.graph.add(Op::SearchSorted, {gather(x, along(Op::ArgSort, x, 1), 1), values},
                                      {{"right", flag(test.coin())}}),
                       test.graph.add(Op::TruePositions, {mask}, {{"count", Dim(test.pick({1, 30, 7000, 15'000}))}})},
                      0);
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

TEST(Fusion, LoopsOfTwoPrecisionsKeepTheirRoundings) {
  for (int64_t columns : {1, 3, 16, 100, 4100}) {
    Case test(static_cast<int>(columns));
    const Value narrow = test.input(test.reals({7, columns}));
    const Value row = test.input(test.whole_numbers({1, columns}, DType::Int32));
    const Value across = transpose(test.input(test.whole_numbers({columns, 7}, DType::Float64)));
    const Value wide = cast(narrow * 3, DType::Float64) / 7 - cast(row, DType::Float64) + across;
    const Value chosen = where((wide > 0.1) & ~(narrow > 1), wide, cast(cast(wide, DType::Float32), DType::Float64));
    const auto kernels = test.expect_match({chosen, sum(chosen, {0}), sum(wide, {1}), cast(wide, DType::Int16)}, 1e-14);
    EXPECT_FALSE(kernels.contains("reference"));
  }
}

TEST(IntegerLoops, WrapInEveryWidthAndLayout) {
  for (int seed = 0; seed < 40 && !HasFailure(); ++seed) {
    Case test(seed);
    const auto dtype = static_cast<DType>(test.pick(1, 5));
    const int64_t columns = test.pick({1, 5, 1100});
    const Value a = test.input(awkward_numbers(test, {9, columns}, dtype));
    const Value b =
        transpose(test.input(awkward_numbers(test, {test.coin() ? columns : 1, test.coin() ? 9 : 1}, dtype)));
    const Value odd = b | full_like(b, 1);
    test.expect_match({a * b - a, abs(-a), a / odd, binary(Op::Rem, a, odd), pow(a, b), where(a < b, ~a, b),
                       where(b <= 0, b, maximum(a, b)), cast(a, DType::Int8)},
                      0);
  }
}

}  // namespace
}  // namespace kiln::testing
