#include <cmath>

#include "random_inputs.h"

namespace kiln::testing {
namespace {

TEST(Indexing, MatchesTheReferenceInAnyLayout) {
  for (int seed = 0; seed < 60; ++seed) {
    Case test(seed);
    const DType dtype = kCommonDTypes[seed % std::size(kCommonDTypes)];
    const Sizes shape = some_shape(test);
    const int64_t axis = test.pick(0, std::ssize(shape) - 1);
    Sizes part = shape;
    part[axis] = test.pick({0, 1, 4, 9});
    const Value x = any_array(test, shape, dtype);
    const Value values = any_array(test, part, dtype);
    const Value row = random_indices(test, {part[axis]}, 0, shape[axis] - 1);
    const Value each = random_indices(test, part, 0, shape[axis] - 1);
    const bool adds = dtype != DType::Bool && test.coin();
    std::vector results{take(x, row, axis), gather(x, each, axis), put(x, row, values, axis, adds),
                        scatter(x, each, values, axis, adds), along(Op::Flip, x, axis)};
    for (const std::string reduction : {"max", "min", "prod"}) {
      if (dtype != DType::Float32) break;
      const Value arriving = where(equal(values, 1.0), std::nan(""), values);
      results.push_back(
          test.graph.add(Op::ScatterReduce, {x, each, arriving}, {{"axis", axis}, {"reduction", reduction}}));
    }
    EXPECT_FALSE(test.expect_match(results, 0).contains("reference")) << seed;
  }
}

}  // namespace
}  // namespace kiln::testing
