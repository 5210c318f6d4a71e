// Order statistics, running extremes and binary search.
#include <cmath>

#include "import/rules.h"

namespace kiln::aten {
namespace {

// 1, 2, 4, ...: enough to span any size that the axis can have.
Sizes doublings(const Dim& size) {
  Sizes steps;
  for (int64_t step = 1; static_cast<double>(step) < std::min(size.bounds().max, 0x1p32); step *= 2)
    steps.push_back(step);
  return steps;
}

Results value_at(const AtenCall& call, Value x, Value positions, int64_t axis) {
  return {as_recorded(call, gather(x, positions, axis)), as_recorded(call, positions, 1)};
}

Results kth_value(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const int64_t axis = call.integer_or("dim", -1);
  return value_at(call, x, slice(along(Op::ArgSort, x, axis), axis, call.dim("k") - 1, 1), axis);
}

// The lower of two middle values. Over a whole tensor, all that equal it share the gradient.
template <bool kSkipsNan>
Results median(const AtenCall& call) {
  const Value x = call.has("dim") ? with_an_axis(call.self()) : flatten(call.self());
  const int64_t axis = call.integer_or("dim", 0);
  const Value numbers = sum(cast(equal(x, x), DType::Int64), {axis});
  Value ranks = maximum(numbers - 1, 0) / 2;
  if (!kSkipsNan) ranks = where(numbers < x.size(axis), numbers, ranks);
  const Value positions = gather(along(Op::ArgSort, x, axis), ranks, axis);
  if (call.has("dim")) return value_at(call, x, positions, axis);
  const Value middle = gather(x, positions, 0);
  if (!is_floating(x.dtype())) return as_recorded(call, middle);
  const Value ties = equal(x, middle) | (not_equal(x, x) & not_equal(middle, middle));
  return as_recorded(call,
                     binary(Op::Overwrite, sum(where(ties, x, 0), {0}) / sum(cast(ties, x.dtype()), {0}), middle));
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

// The last place of the least of the most frequent values.
Results mode(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const int axis = x.axis(call.integer_or("dim", -1));
  const Value order = along(Op::ArgSort, x, axis);
  const Value sorted = gather(x, order, axis);
  const Value counting = iota(x.graph(), x.size(axis));
  const Value places = spread(counting, axis, x.rank());
  const Value starts = where(not_equal(sorted, take(sorted, maximum(counting - 1, 0), axis)), places, 0);
  const Value lengths = places - running_choice(starts, axis, [](Value a, Value b) { return maximum(a, b); });
  return value_at(call, x, gather(order, along(Op::ArgMax, lengths, axis), axis), axis);
}

template <bool kLargest>
Results running_extreme(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const int axis = x.axis(call.integer("dim"));
  const Value places = broadcast(spread(iota(x.graph(), x.size(axis)), axis, x.rank()), x.shape());
  const auto better = [&](Value earlier, Value later) {
    const Value old = gather(x, earlier, axis);
    const Value fresh = gather(x, later, axis);
    return where(not_equal(fresh, fresh) | (kLargest ? fresh >= old : fresh <= old), later, earlier);
  };
  return value_at(call, x, running_choice(places, axis, better), axis);
}

Results running_log_sum(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const auto log_sum = [](Value a, Value b) {
    const Value top = detach(maximum(a, b));
    const Value shift = where(equal(abs(top), HUGE_VAL), 0, top);
    return log(exp(a - shift) + exp(b - shift)) + shift;
  };
  return as_recorded(call, running_choice(cast(x, DType::Float64), x.axis(call.integer("dim")), log_sum));
}

// Builds each answer bit by bit, from the highest.
Results search(const AtenCall& call) {
  call.ignore({"out_int32"});
  const std::string_view name = call.has("boundaries") ? "boundaries" : "sorted_sequence";
  const DType dtype = call.promoted({name, "self"});
  Value sorted = call.operand(name, dtype);
  if (call.has("sorter"))
    sorted = gather(sorted, check_index(call.tensor("sorter"), sorted.size(-1), false, "index"), -1);
  const Value wanted = sorted.rank() == 1 ? flatten(call.operand("self", dtype)) : call.operand("self", dtype);
  const bool right = call.text_or("side", call.flag_or("right", false) ? "right" : "left") == "right";
  const Dim size = sorted.size(-1);
  Shape before(sorted.rank(), 0);
  before.back() = 1;
  sorted = pad(sorted, before, Shape(sorted.rank(), 0), 0);  // so that `passed` indexes the last one passed
  Value passed = full(call.graph(), {DType::Int64, wanted.shape()}, 0);
  const Sizes steps = doublings(size + 1);
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    const Value tried = minimum(passed + Dim(*step), size);
    const Value met = gather(sorted, tried, -1);
    passed = where(right ? met > wanted : met >= wanted, passed, tried);
  }
  return as_recorded(call, passed);
}

constexpr ImportRule kRules[] = {
    {"kthvalue", kth_value},
    {"median median.dim", median<false>},
    {"nanmedian nanmedian.dim", median<true>},
    {"mode", mode},
    {"cummax", running_extreme<true>},
    {"cummin", running_extreme<false>},
    {"logcumsumexp", running_log_sum},
    {"searchsorted.Tensor searchsorted.Scalar bucketize.Tensor bucketize.Scalar", search},
};

}  // namespace

Rules sort_rules() { return kRules; }

}  // namespace kiln::aten
