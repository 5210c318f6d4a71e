// Fourier transforms, linear systems, small products and distances, on every vector width.
#include "ir/linalg.h"
#include <cmath>
#include "harness.h"
#include "ir/fourier.h"

namespace kiln::testing {
namespace {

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
      test.expect_kernel({concat({result.real, result.imaginary_or_zero()}, 0)}, "fft", 1e-5);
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
    test.expect_kernel({matmul(a, test.scrambled_input({19, 2, depth, test.pick(1, 5)}))}, "small_products", 0);
  }
}

TEST(Linalg, DistancesAndOverlapsMatchTheReference) {
  for (double power : {1.0, 2.0, HUGE_VAL}) {
    Case test(1);
    const Attributes attributes{{"p", power}};
    const Value a = test.scrambled_input({203, 3});
    const Value b = test.scrambled_input({18, 3});
    const Value y = test.graph.add(Op::Distances, {b, a}, attributes);
    test.expect_kernel(
        {y, test.graph.add(Op::Distances, {a}, attributes),
         test.graph.add(Op::DistancesGrad, {a, b, test.scrambled_input({203, 18}), transpose(y)}, attributes)},
        "distances", 1e-6);
  }
  Case test(2);
  const Value corners = test.input(test.reals({300, 2}, 9));
  const Value boxes = concat({corners, corners + abs(test.input(test.reals({300, 2})))}, 1);
  test.expect_kernel({test.graph.add(Op::NonMaxSuppression, {boxes}, {{"threshold", 0.2}})}, "non_max_suppression", 0);
}

}  // namespace
}  // namespace kiln::testing
