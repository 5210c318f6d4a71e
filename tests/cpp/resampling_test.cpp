// Resampling, sparse products, Fourier transforms, linear systems and distances, on every vector width.
#include <cmath>

#include "core/elements.h"
#include "harness.h"
#include "ir/fourier.h"
#include "ir/linalg.h"
#include "ir/sampling.h"

namespace kiln::testing {
namespace {

void expect_kernel(Case& test, const std::vector<Value>& results, const std::string& kernel, double tolerance) {
  const std::set<std::string> kernels = test.expect_match(results, tolerance);
  EXPECT_TRUE(kernels.contains(kernel));
  EXPECT_FALSE(kernels.contains("reference"));
}

Value indices(Case& test, const Sizes& shape, int64_t least, int64_t most) {
  Sizes values(element_count(shape));
  for (int64_t& value : values) value = test.pick(least, most);
  return test.input(tensor_of(DType::Int64, shape, values));
}

TEST(Resampling, FiltersAndTheirGradientsMatchTheReference) {
  const std::vector<std::string> modes{"nearest", "linear",    "cubic",   "cubic-antialias",
                                       "reflect", "replicate", "circular"};
  for (int seed = 0; seed < 42; ++seed) {
    SCOPED_TRACE(seed);
    Case test(seed);
    Sizes shape{test.pick(1, 2), test.pick({1, 3, 19})};
    Shape size;
    Shape before(2, 0);
    for (int axis = 0; axis <= seed % 3; ++axis) {
      shape.push_back(test.pick({3, 5, axis == seed % 3 ? 37 : 9}));
      size.emplace_back(test.pick({1, 4, axis == seed % 3 ? 41 : 11}));
      before.emplace_back(test.pick(1, 2));
    }
    const bool pads = seed % 7 >= 4;
    const Attributes attributes{
        {"mode", modes[seed % 7]}, {"size", size},    {"scales", std::vector<double>(size.size())},
        {"before", before},        {"after", before}, {"input", to_shape(shape)}};
    const Value y = test.graph.add(pads ? Op::EdgePad : Op::Resize, {test.scrambled_input(shape)}, attributes);
    const Value dy = test.scrambled_input(evaluate(y.shape(), {}));
    expect_kernel(test, {y, test.graph.add(pads ? Op::EdgePadGrad : Op::ResizeGrad, {dy}, attributes)},
                  "separable_filter", 1e-5);
  }
}

TEST(Resampling, SamplesAndTheirGradientsMatchTheReference) {
  for (int seed = 0; seed < 18; ++seed) {
    SCOPED_TRACE(seed);
    Case test(seed);
    Sizes shape{test.pick(1, 2), test.pick({1, 3, 6, 35}), 4, 5, 3};
    shape.resize(test.pick(3, seed % 3 == 2 ? 4 : 5));
    const Sizes points{shape[0], test.pick({5, 131}), std::ssize(shape) - 2};
    Sizes derivatives(points[2]);
    derivatives[0] = seed % 3 > 0 ? test.pick(0, 1) : 0;
    const Attributes attributes{{"mode", std::array{"nearest", "linear", "cubic"}[seed % 3]},
                                {"padding", std::array{"zeros", "border", "reflection"}[seed / 3 % 3]},
                                {"align_corners", flag(test.coin())},
                                {"derivatives", derivatives},
                                {"size", to_shape(shape).without_first(2)}};
    const Value at = test.input(test.reals(points, 4));
    const Value y = test.graph.add(Op::Sample, {test.scrambled_input(shape), at}, attributes);
    const Value dx = test.graph.add(Op::SampleGrad, {test.scrambled_input(evaluate(y.shape(), {})), at}, attributes);
    expect_kernel(test, {y, dx}, "sample", 2e-5);
  }
}

TEST(Resampling, SparseProductsSkipNegativeIndices) {
  for (int64_t columns : {1, 5, 213}) {
    Case test(static_cast<int>(columns));
    const Value x = test.scrambled_input({9, columns});
    const Value sources = indices(test, {60}, -1, 8);
    const Value weights = test.input(test.whole_numbers({60}));
    expect_kernel(test,
                  {SparseProduct{x, sources, indices(test, {60}, -1, 20), weights}.add_node(25),
                   SparseProduct{x, sources, iota(test.graph, 60) / 4 - 2}.add_node(14),
                   SparseProduct{x, reshape(sources, {12, 5}), std::nullopt, reshape(weights, {12, 5})}.add_node(12)},
                  "sparse_product", 0);
  }
}

TEST(Fourier, AnyLengthMatchesTheReference) {
  int seed = 0;
  for (int64_t size : {1, 2, 6, 35, 64, 67, 122, 134, 256, 521, 768}) {
    for (int form = 0; form < 4; ++form) {
      SCOPED_TRACE(++seed);
      Case test(seed);
      const auto some = [&] { return test.pick({size, size / 2 + 1, size / 3 + 1}); };
      const Sizes shape{test.pick({1, size < 200 ? 18 : 2}), some(), test.pick({1, 1, size < 100 ? 17 : 1})};
      Complex z{test.input(test.reals(shape))};
      if (form % 2 == 1) z.imaginary = test.input(test.reals(shape));
      const Complex result = fourier(z, 1, size, some(), test.coin() ? 1 : -1, form >= 2);
      expect_kernel(test, {concat({result.real, result.imaginary_or_zero()}, 0)}, "fft", 1e-5);
    }
  }
}

TEST(Linalg, SystemsMatchTheReference) {
  for (int64_t size : {1, 5, 35}) {
    Case test(static_cast<int>(size));
    const Value noise = test.input(test.reals({2, size, size}, 0.5 / static_cast<double>(size)));
    const Value a = noise + identity_like(noise) * 2;
    const Value b = test.scrambled_input({2, size, size % 16});
    const auto [x, pivots] = solve(along(Op::Flip, a, 1), b);
    const Value wide = solve(cast(a, DType::Float64), cast(b, DType::Float64)).x;
    const auto kernels = test.expect_match(
        {x, pivots, wide, solve(a, b, "upper").x, solve(a, b, "lower").x, unary(Op::Cholesky, a)}, 1e-5);
    EXPECT_TRUE(kernels.contains("solve") && kernels.contains("cholesky"));
  }
}

TEST(Linalg, SmallProductsMatchTheReference) {
  for (int seed = 0; seed < 12; ++seed) {
    Case test(seed);
    const int64_t depth = test.pick(1, 9);
    const Value a = test.scrambled_input({test.pick({1, 19}), test.pick(1, 2), test.pick(1, 5), depth});
    expect_kernel(test, {matmul(a, test.scrambled_input({19, 2, depth, test.pick(1, 5)}))}, "small_products", 0);
  }
}

TEST(Linalg, DistancesAndOverlapsMatchTheReference) {
  for (double power : {1.0, 2.0, HUGE_VAL}) {
    Case test(1);
    const Attributes attributes{{"p", power}};
    const Value a = test.scrambled_input({203, 3});
    const Value b = test.scrambled_input({18, 3});
    const Value y = test.graph.add(Op::Distances, {b, a}, attributes);
    expect_kernel(
        test,
        {y, test.graph.add(Op::Distances, {a}, attributes),
         test.graph.add(Op::DistancesGrad, {a, b, test.scrambled_input({203, 18}), transpose(y)}, attributes)},
        "distances", 1e-6);
  }
  Case test(2);
  const Value corners = test.input(test.reals({300, 2}, 9));
  const Value boxes = concat({corners, corners + abs(test.input(test.reals({300, 2})))}, 1);
  expect_kernel(test, {test.graph.add(Op::NonMaxSuppression, {boxes}, {{"threshold", 0.2}})}, "non_max_suppression", 0);
}

}  // namespace
}  // namespace kiln::testing
