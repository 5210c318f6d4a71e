// Resampling and sparse products, on every vector width.

#include "ir/sampling.h"
#include "random_inputs.h"

namespace kiln::testing {
namespace {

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
    test.expect_kernel({y, test.graph.add(pads ? Op::EdgePadGrad : Op::ResizeGrad, {dy}, attributes)},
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
    test.expect_kernel({y, dx}, "sample", 2e-5);
  }
}

TEST(Resampling, SparseProductsSkipNegativeIndices) {
  for (int64_t columns : {1, 5, 213}) {
    Case test(static_cast<int>(columns));
    const Value x = test.scrambled_input({9, columns});
    const Value sources = random_indices(test, {60}, -1, 8);
    const Value weights = test.input(test.whole_numbers({60}));
    test.expect_kernel(
        {SparseProduct{x, sources, random_indices(test, {60}, -1, 20), weights}.add_node(25),
         SparseProduct{x, sources, iota(test.graph, 60) / 4 - 2}.add_node(14),
         SparseProduct{x, reshape(sources, {12, 5}), std::nullopt, reshape(weights, {12, 5})}.add_node(12)},
        "sparse_product", 0);
  }
}

}  // namespace
}  // namespace kiln::testing
