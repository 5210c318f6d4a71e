#include <cmath>

#include "core/elements.h"
#include "harness.h"

namespace kiln::testing {
namespace {

constexpr DType kDTypes[] = {DType::Bool, DType::UInt8, DType::Int32, DType::Int64, DType::Float32};

Sizes some_shape(Case& test) {
  Sizes shape(test.pick(1, 4));
  for (int64_t& size : shape) size = test.pick({1, 2, 3, 5});
  shape[test.pick(0, std::ssize(shape) - 1)] = test.pick({1, 7, 67, 300});
  return shape;
}

Value positions(Case& test, const Sizes& shape, int64_t extent) {
  Sizes values(element_count(shape));
  for (int64_t& value : values) value = test.pick(0, extent - 1);
  return test.input(tensor_of(DType::Int64, shape, values));
}

Value any_array(Case& test, const Sizes& shape, DType dtype) {
  const Value x = test.scrambled_input(shape);
  return dtype == DType::UInt8 ? cast(abs(x), dtype) : cast(x, dtype);
}

TEST(Movement, IndexingMatchesTheReferenceInAnyLayout) {
  for (int seed = 0; seed < 60; ++seed) {
    Case test(seed);
    const DType dtype = kDTypes[seed % std::size(kDTypes)];
    const Sizes shape = some_shape(test);
    const int64_t axis = test.pick(0, std::ssize(shape) - 1);
    Sizes part = shape;
    part[axis] = test.pick({0, 1, 4, 9});
    const Value x = any_array(test, shape, dtype);
    const Value values = any_array(test, part, dtype);
    const Value row = positions(test, {part[axis]}, shape[axis]);
    const Value each = positions(test, part, shape[axis]);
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

TEST(Movement, LinesMatchTheReferenceWithTiesAndNaN) {
  for (int seed = 0; seed < 60; ++seed) {
    Case test(seed);
    const DType dtype = kDTypes[seed % std::size(kDTypes)];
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

TEST(Movement, IntegerArithmeticMatchesTheReference) {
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

TEST(Movement, AttentionOverACacheMatchesTheReference) {
  for (int seed = 0; seed < 40; ++seed) {
    Case test(seed);
    const int64_t queries = test.pick({1, 1, 4, 5, 30});
    const int64_t length = queries + test.pick(0, 50);
    const int64_t depth = test.pick({3, 16, 40});
    const int64_t groups = test.pick(1, 3);
    const int64_t repeats = test.pick(1, 3);
    const int64_t start = test.pick(0, length - queries);
    std::vector operands{test.input(test.reals({2, groups * repeats, queries, depth}))};
    for (const char* name : {"keys", "values"}) {
      test.state[name].value = test.reals({2, groups, length, depth});
      const Value cache = test.graph.read_state(name, {DType::Float32, {2, groups, length, depth}});
      const Value filled = update_slice(cache, test.input(test.reals({2, groups, queries, depth})), 2, start);
      test.graph.state_writes[name] = filled.id();
      operands.push_back(reshape(broadcast(unsqueeze(filled, 2), {2, groups, repeats, length, depth}),
                                 {2, groups * repeats, length, depth}));
    }
    // A shift below zero leaves the first query nothing to see.
    const Value last_seen = unsqueeze(iota(test.graph, queries), 1) + Dim(test.coin() ? start : -1);
    const Value bias = test.input(test.reals({test.pick(1, 2), test.coin() ? groups * repeats : 1, queries, length}));
    operands.push_back(where(iota(test.graph, length) <= last_seen, bias, test.coin() ? -HUGE_VAL : -3.4e38));
    const Value result = test.graph.add(Op::Attention, operands, {{"scale", 0.3}, {"causal", flag(false)}});
    EXPECT_TRUE(test.expect_match({result}, 1e-5).contains("cached_attention")) << seed;
  }
}

}  // namespace
}  // namespace kiln::testing
