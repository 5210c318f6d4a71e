// Running extremes, binary search and the positions in a mask: their shapes, and their forms in plain indexing.
#include <cmath>

#include "ir/builder.h"
#include "ir/expansions.h"
#include "ir/shape_rules.h"

namespace kiln {
namespace {

// 1, 2, 4, ...: enough to span any size that the axis can have.
Sizes doublings(const Dim& size) {
  Sizes steps;
  for (int64_t step = 1; static_cast<double>(step) < std::min(size.bounds().max, 0x1p32); step *= 2)
    steps.push_back(step);
  return steps;
}

// A scan along the axis by any associative `choose`, in a number of steps that is the logarithm of its size.
template <class Choice>
Value running_choice(Value places, int axis, Choice choose) {
  const Value counting = iota(places.graph(), places.size(axis));
  for (int64_t step : doublings(places.size(axis))) {
    const Value earlier = take(places, maximum(counting - Dim(step), 0), axis);
    places = where(spread(counting >= Dim(step), axis, places.rank()), choose(earlier, places), places);
  }
  return places;
}

Value running_position(Value x, int axis, bool largest) {
  const Value places = broadcast(spread(iota(x.graph(), x.size(axis)), axis, x.rank()), x.shape());
  return running_choice(places, axis, [&](Value earlier, Value later) {
    const Value old = gather(x, earlier, axis);
    const Value fresh = gather(x, later, axis);
    return where(not_equal(fresh, fresh) | (largest ? fresh >= old : fresh <= old), later, earlier);
  });
}

int axis_in(const Attributes& attributes) { return static_cast<int>(attributes.integer("axis")); }

}  // namespace

namespace rules {

Type search_sorted(const Signature& node) {
  common_dtype(node);
  expect(node[0].rank() >= 1 && node[1].rank() == node[0].rank(), "the ranks differ");
  Shape shape = node[0].shape;
  shape.back() = node[1].shape.back();
  expect_shape(node[1].shape, shape);
  return {DType::Int64, node[1].shape};
}

Type true_positions(const Signature& node) {
  expect(node[0].dtype == DType::Bool && node[0].rank() == 1, "it needs one row of truth values");
  return {DType::Int64, {node.attributes.dim("count")}};
}

}  // namespace rules

namespace expansions {

Value cum_arg_max(std::span<const Value> operands, const Attributes& attributes) {
  return running_position(operands[0], axis_in(attributes), true);
}

Value cum_arg_min(std::span<const Value> operands, const Attributes& attributes) {
  return running_position(operands[0], axis_in(attributes), false);
}

Value log_cum_sum_exp(std::span<const Value> operands, const Attributes& attributes) {
  const auto log_sum = [](Value a, Value b) {
    const Value top = detach(maximum(a, b));
    const Value shift = where(equal(abs(top), HUGE_VAL), 0, top);
    return log(exp(a - shift) + exp(b - shift)) + shift;
  };
  return cast(running_choice(cast(operands[0], DType::Float64), axis_in(attributes), log_sum), operands[0].dtype());
}

// It looks where PyTorch's search does, which decides the answer for a row that ends in NaN.
Value search_sorted(std::span<const Value> operands, const Attributes& attributes) {
  const Value wanted = operands[1];
  const Dim size = operands[0].size(-1);
  Shape after(wanted.rank(), 0);
  after.back() = 1;
  const Value sorted = pad(operands[0], Shape(wanted.rank(), 0), after, 0);  // for the searches that have ended
  Value low = full(wanted.graph(), {DType::Int64, wanted.shape()}, 0);
  Value high = low + size;
  for (size_t steps = doublings(size + 1).size(); steps > 0; --steps) {
    const Value middle = (low + high) / 2;
    const Value met = gather(sorted, middle, -1);
    const Value is_past = equal(low, high) | (attributes.flag("right") ? met > wanted : met >= wanted);
    low = where(is_past, low, middle + 1);
    high = where(is_past, middle, high);
  }
  return low;
}

// What is false, or comes too late, lands in one spare place at the end.
Value true_positions(std::span<const Value> operands, const Attributes& attributes) {
  const Value mask = operands[0];
  const Dim& count = attributes.dim("count");
  const Value ranks = along(Op::CumSum, cast(mask, DType::Int64), 0) - 1;
  const Value places = full(mask.graph(), {DType::Int64, {count + 1}}, 0);
  const Value slots = where(mask & (ranks < count), ranks, count);
  return slice(put(places, slots, iota(mask.graph(), mask.size(0)), 0, false), 0, 0, count);
}

}  // namespace expansions
}  // namespace kiln
