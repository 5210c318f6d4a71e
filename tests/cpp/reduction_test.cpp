// Reductions, scans, sorts and searches along any axis.
#include <cmath>

#include "random_inputs.h"

namespace kiln::testing {
namespace {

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

TEST(Reductions, InAnyLayoutMatchTheReferenceWithTiesAndNaN) {
  for (int seed = 0; seed < 60; ++seed) {
    Case test(seed);
    const DType dtype = kCommonDTypes[seed % std::size(kCommonDTypes)];
    const Sizes shape = some_shape(test);
    Value x = any_array(test, shape, dtype);
    if (dtype == DType::Float32 && test.coin()) x = where(equal(x, 1.0), std::nan(""), x);
    Sizes axes = test.shuffled_axes(x.rank());
    axes.resize(test.pick(1, x.rank()));
    const int64_t axis = axes[0];
    const auto sorted = [&](bool descending) {
      return along(Op::ArgSort, x, axis, {{"descending", flag(descending)}});
    };
    const bool descending = test.coin();
    std::vector results{reduce(Op::Max, x, axes), reduce(Op::Min, x, axes), along(Op::ArgMax, x, axis),
                        along(Op::ArgMin, x, axis), sorted(descending)};
    results.push_back(slice(sorted(!descending), axis, 0, test.pick(1, shape[axis])));
    if (dtype != DType::Bool) results.insert(results.end(), {along(Op::CumSum, x, axis), sum(x, axes)});
    EXPECT_FALSE(test.expect_match(results, 0).contains("reference")) << seed;
  }
}

}  // namespace
}  // namespace kiln::testing
