#include "random_inputs.h"

namespace kiln::testing {
namespace {

TEST(IntegerLoops, MatchTheReference) {
  for (int seed = 0; seed < 30; ++seed) {
    Case test(seed);
    const auto dtype = static_cast<DType>(test.pick(1, 5));
    const Sizes shape = some_shape(test);
    const Value a = any_array(test, shape, dtype) * 41.0;
    const Value b = broadcast(any_array(test, {shape.back()}, dtype), to_shape(shape));
    const Value divisor = where(equal(b, 0.0), 7.0, b);
    std::vector results{-a, abs(a), ~a, a / divisor, binary(Op::Rem, a, divisor), cast(a, DType::Int8), b + b};
    for (Op op : {Op::Add, Op::Sub, Op::Mul, Op::Maximum, Op::Minimum, Op::And, Op::Or, Op::Xor, Op::NotEqual, Op::Less,
                  Op::LessEqual})
      results.push_back(binary(op, a, b));
    results.push_back(check_index(b, 4, true, "index"));
    EXPECT_FALSE(test.expect_match(results, 0).contains("reference")) << seed;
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
