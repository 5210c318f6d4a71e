#include <cmath>

#include "core/elements.h"
#include "harness.h"

namespace kiln::testing {
namespace {

TEST(Pointwise, EachFunctionMatchesAcrossItsRange) {
  for (Op op : {Op::Neg, Op::Abs, Op::Floor, Op::Round, Op::Trunc, Op::Sqrt, Op::Rsqrt, Op::Exp, Op::Log, Op::Log1p,
                Op::Sin, Op::Cos, Op::Tanh, Op::Erf, Op::Sigmoid, Op::Silu, Op::Gelu, Op::GeluTanh, Op::HardSwish}) {
    for (double spread : {1e-4, 0.6, 3.0, 20.0, 88.0}) {
      Case test(static_cast<int>(op));
      const Tensor x = test.reals({1031}, spread);
      for (int64_t lane = 0; lane < 17; ++lane) x.data<float>()[lane * 33] = NAN;
      x.data<float>()[1] = INFINITY;
      x.data<float>()[2] = 0;
      x.data<float>()[3] = -INFINITY;
      x.data<float>()[1030] = NAN;
      EXPECT_EQ(test.expect_match({unary(op, test.input(x))}, 1e-6), std::set<std::string>{"fused_loop"})
          << to_text(op);
    }
  }
}

TEST(Pointwise, ExponentialOverflowsAndUnderflowsWhereFloatsDo) {
  Case test(0);
  const Value y = exp(test.input(tensor_of<float>(DType::Float32, {5}, {88.7F, 88.8F, 1e30F, -104.5F, -1e30F})));
  test.expect_match({y, cast(equal(y, 0), DType::Float32)}, 1e-6);
}

TEST(Pointwise, MaximumAndMinimumKeepANaNOnEitherSide) {
  Case test(0);
  const Tensor x = test.whole_numbers({35, 35});
  for (int64_t i = 0; i < 35; ++i) x.data<float>()[i * 36] = NAN;
  const Value a = test.input(x);
  const Value b = test.input(test.whole_numbers({35, 35}));
  test.expect_match(
      {maximum(a, b), maximum(b, a), minimum(a, b), minimum(b, a), clamp(a, -1, 1), a < b, not_equal(a, b)}, 0);
}

// Grows a graph from whatever it has so far. Values stay small and whole, so every result is exact.
class RandomGraph {
 public:
  explicit RandomGraph(Case& test) : test_(test) {
    const Sizes shape{test.pick(1, 4), test.pick({1, 2, 6, 17}), test.pick({1, 4, 6}), test.pick({1, 3, 8, 300})};
    values_ = {test.scrambled_input(shape), test.scrambled_input(shape)};
    for (const std::string name : {"a", "b"}) {
      test.state[name].value = test.whole_numbers(shape);
      values_.push_back(test.graph.read_state(name, values_[0].type()));
    }
    for (int64_t count = test.pick(3, 30); count > 0; --count) values_.push_back(grow(any()));
    for (const std::string name : {"a", "b"}) {
      if (test.coin()) test.graph.state_writes[name] = partner_of(values_[0]).id();
    }
  }

  Value any() {
    return values_[std::max(test_.pick(0, std::ssize(values_) - 1), test_.pick(0, std::ssize(values_) - 1))];
  }

 private:
  Value partner_of(Value x) {
    for (int tries = 0; tries < 6; ++tries) {
      if (const Value other = any(); other.shape() == x.shape()) return other;
    }
    return x;
  }

  Value stretchable_to(Value x) {
    Sizes shape = evaluate(x.shape(), {});
    for (int64_t& size : shape) size = test_.coin() ? size : 1;
    return test_.weights(shape);
  }

  Value regroup(Value x) {
    Shape shape = x.shape();
    const int64_t from = test_.pick(0, 3);
    const int64_t to = test_.pick(0, 3);
    const int64_t size = shape[from].constant();
    const int64_t factor = size % 2 == 0 && test_.coin() ? 2 : size;
    shape[from] = size / factor;
    shape[to] = shape[to] * factor;
    return reshape(x, shape);
  }

  Value grow(Value x) {
    const int64_t axis = test_.pick(0, 3);
    const int64_t size = x.size(axis).constant();
    const bool is_small = product(x.shape()).constant() < 20000;
    switch (test_.pick(0, 17)) {
      case 0: return clamp(x + partner_of(x), -5, 5);
      case 1: return clamp(x * partner_of(x) + stretchable_to(x), -5, 5);
      case 2: return where((x < partner_of(x)) & ~equal(x, 1), x, stretchable_to(x));
      case 3: return maximum(-x, partner_of(x));
      case 4: return clamp(x - sum(x, {axis}), -5, 5);
      case 5: return minimum(abs(sum(x * partner_of(x), {axis, (axis + test_.pick(1, 3)) % 4})), 5);
      case 6:
      case 7: return permute(x, test_.shuffled_axes(4));
      case 8:
      case 9: return regroup(x);
      case 10: return slice(x, axis, size / 3, (size + 2) / 3, 2 - size % 3 % 2);
      case 11: return is_small ? concat({x, partner_of(x)}, axis) : x;
      case 12: return is_small ? pad(x, {0, 1, 0, 2}, {1, 0, 0, 1}, 2) : x;
      case 13: return update_slice(x, slice(partner_of(x), axis, 0, (size + 1) / 2), axis, size / 2);
      case 14: return take(x, (size - 1) - iota(x.graph(), size), axis);
      case 15: return cast(cast(x * 0.5, test_.coin() ? DType::Int32 : DType::Bool), DType::Float32);
      case 16:
        return x.size(3).constant() > 64
                   ? x
                   : clamp(matmul(x, test_.weights(Sizes(2, x.size(3).constant()))) + partner_of(x), -5, 5);
      default: return broadcast(reduce(Op::Max, x, {axis}), x.shape());
    }
  }

  Case& test_;
  std::vector<Value> values_;
};

TEST(Fusion, RandomGraphsOfViewsSumsAndStateAreExact) {
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    Case test(seed);
    RandomGraph random(test);
    test.expect_match({random.any(), random.any(), random.any()}, 0);
  }
}

TEST(Fusion, RowsThatRepeatAreExactAtEveryLength) {
  for (int64_t columns : {1, 3, 16, 24, 100, 128, 129, 960, 4100}) {
    for (int64_t rows : {1, 2, 67, 1'000}) {
      if (rows * columns > 300'000) continue;
      Case test(static_cast<int>(rows + columns));
      const Value x = test.input(test.whole_numbers({rows, columns}));
      const Value y = x * test.input(test.whole_numbers({1, columns})) + test.input(test.whole_numbers({1, 1}));
      const Value z = clamp(y, -3, 3) - x;
      test.expect_match({z, sum(y, {0}), sum(z * x, {0}), sum(z, {0, 1})}, 0);
    }
  }
}

TEST(Fusion, ASumOverNothingIsZero) {
  Case test(0);
  const Value x = test.input(test.whole_numbers({3, 0, 5}));
  test.expect_match({sum(x + 1, {1}), sum(x, {0}), concat({x, test.input(test.whole_numbers({3, 2, 5}))}, 1)}, 0);
}

TEST(Fusion, AChainOfReshapesAndPermutesIsOneCopy) {
  Case test(0);
  const Value x = permute(test.input(test.whole_numbers({2, 8, 8, 6})), {0, 3, 1, 2});
  const Value patches = transpose(reshape(transpose(reshape(x, {48, 2, 4, 2}), 1, 2), {2, 6, 16, 4}), 1, 3);
  EXPECT_EQ(test.expect_match({reshape(patches, {8, 16, 6})}, 0), std::set<std::string>{"copy"});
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

}  // namespace
}  // namespace kiln::testing
