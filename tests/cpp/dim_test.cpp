#include "core/integers.h"
#include "harness.h"
#include "ir/dim_parser.h"

namespace kiln::testing {
namespace {

const std::vector<Symbol> symbols{{"a", 1, 40}, {"b", 0, kUnbounded}};

Dim parsed(std::string_view text) { return parse_dim(text, symbol_resolver(symbols)); }

struct Sample {
  Dim dim;
  int64_t value;
};

Sample random_expression(Case& test, const Sizes& values, int depth) {
  if (depth == 0) {
    const int64_t choice = test.pick(-6, 6);
    return test.coin()
               ? Sample{choice, choice}
               : Sample{Dim::symbol(choice > 0 ? 1 : 0, symbols[choice > 0 ? 1 : 0]), values[choice > 0 ? 1 : 0]};
  }
  const auto [x, a] = random_expression(test, values, depth - 1);
  const auto [y, b] = random_expression(test, values, static_cast<int>(test.pick(0, depth - 1)));
  const int64_t divisor = test.pick(1, 6);
  switch (test.pick(0, 8)) {
    case 0: return {x + y, a + b};
    case 1: return {x - y, a - b};
    case 2: return {x * y, a * b};
    case 3: return {min(x, y), std::min(a, b)};
    case 4: return {max(x, y), std::max(a, b)};
    case 5: return {is_less(x, y), a < b ? 1 : 0};
    case 6: return b == 0 ? Sample{x, a} : Sample{floor_divide(x, y), floor_quotient(a, b)};
    case 7: return {Dim::apply(Dim::Function::Modulo, x, divisor), floor_remainder(a, divisor)};
    default: return {floor_divide(x, divisor), floor_quotient(a, divisor)};
  }
}

TEST(Dim, SimplifiesPrintsAndBoundsWithoutChangingTheValue) {
  for (int seed = 0; seed < 5000; ++seed) {
    Case test(seed);
    const Sizes values{test.pick(1, 40), test.pick(0, 30)};
    const auto [dim, value] = random_expression(test, values, 4);
    ASSERT_EQ(dim.evaluate(values), value) << to_text(dim);
    ASSERT_EQ(parsed(to_text(dim)).evaluate(values), value) << to_text(dim);
    ASSERT_FALSE(dim.bounds().min > static_cast<double>(value) || dim.bounds().max < static_cast<double>(value))
        << to_text(dim);
  }
}

TEST(Dim, StridedLayersNestIntoOneDivision) { EXPECT_EQ(parsed("((a - 1)//2 + 1 - 1)//2 + 1"), parsed("(a + 3)//4")); }

TEST(Dim, ReadsSymPyAndPython) {
  EXPECT_EQ(parsed("Add(Mul(Integer(2), Symbol('a', positive=True, integer=True)), Integer(-3))"), parsed("2*a - 3"));
  EXPECT_EQ(parsed("a % 4 == 0 and not 3 <= b < 9").evaluate(Sizes{8, 9}), 1);
  EXPECT_EQ(parsed("a % 4 == 0 and not 3 <= b < 9").evaluate(Sizes{8, 8}), 0);
}

TEST(Dim, RealArithmeticIsPythons) {
  const Dim scaled = parsed("TruncToInt(Mul(Float('0.69999999999999996', precision=53), ToFloat(Symbol('b'))))");
  EXPECT_EQ(scaled.evaluate(Sizes{1, 90}), 62);
  EXPECT_EQ(parsed(to_text(scaled)).evaluate(Sizes{1, 90}), 62);
  EXPECT_EQ(parsed("math.ceil(b / 2)").evaluate(Sizes{1, 7}), 4);
}

TEST(Dim, RefusesCodeOverflowAndDeepNesting) {
  EXPECT_THROW(parsed("__import__('os').system('true')"), Error);
  EXPECT_THROW(parsed(std::string(100000, '(')), Error);
  EXPECT_THROW(parsed("b*b*b").evaluate(Sizes{1, int64_t{1} << 30}), Error);
  EXPECT_THROW(parsed("a // b").evaluate(Sizes{1, 0}), Error);
}

TEST(Shape, AnAxisThatIsNotThereIsAnError) {
  const Shape shape{2, 3};
  EXPECT_EQ(shape.without_first(1), Shape{3});
  EXPECT_EQ(shape.without_last(2), Shape{});
  EXPECT_EQ(shape.with_before_last(1, 5), (Shape{2, 5, 3}));
  EXPECT_THROW(shape[2], ShapeError);
  EXPECT_THROW(Shape().back(), ShapeError);
  EXPECT_THROW(shape.without_first(3), ShapeError);
  EXPECT_THROW(shape.with_before_last(3, 1), ShapeError);
}

}  // namespace
}  // namespace kiln::testing
