// The draws have PyTorch's distributions, but come from Kiln's own generator.
#include <cmath>
#include <numbers>

#include "import/rules.h"

namespace kiln::aten {

Value dropout(const AtenCall& call, Value x, double probability, const Shape& mask_shape) {
  if (probability == 0) return x;
  const Value kept = cast(call.random(mask_shape) >= probability, x.dtype());
  return x * (probability == 1 ? kept : kept * (1 / (1 - probability)));
}

namespace {

template <bool kWholeChannels>
Results drop(const AtenCall& call) {
  const Value x = call.self();
  const double probability = call.real("p");
  Shape mask = x.shape();
  for (size_t axis = 2; kWholeChannels && axis < mask.size(); ++axis) mask[axis] = 1;
  return call.flag_or("train", true) ? dropout(call, x, probability, mask) : x;
}

Results drop_with_mask(const AtenCall& call) {
  const Value x = call.self();
  const double probability = call.real("p");
  const Value scales = dropout(call, full_like(x, 1), call.flag_or("train", true) ? probability : 0, x.shape());
  return {x * scales, not_equal(scales, 0)};
}

Shape drawn_shape(const AtenCall& call) {
  call.ignore({"self"});
  return call.result_type().shape;
}

// Two draws give 48 bits, where one would leave gaps in a wide range and ties in a long permutation.
Value fine_draw(const AtenCall& call, const Shape& shape) {
  const Value coarse = cast(call.random(shape), DType::Float64);
  return coarse + cast(call.random(shape), DType::Float64) * 0x1p-24;
}

Value draw_for_result(const AtenCall& call) {
  return call.dtype() == DType::Float64 ? fine_draw(call, drawn_shape(call)) : call.random(drawn_shape(call));
}

template <bool kFromSelf>
Results bernoulli(const AtenCall& call) {
  const Value probability = call.operand_or(kFromSelf ? "self" : "p", DType::Float32, 0.5);
  return cast(call.random(drawn_shape(call)) < probability, call.dtype());
}

Results uniform(const AtenCall& call) {
  const double from = call.real_or("from", 0);
  Value draw = draw_for_result(call);
  // Rounding to a narrower type could otherwise reach 1.
  if (call.dtype() < DType::Float32) draw = minimum(draw, call.dtype() == DType::Float16 ? 1 - 0x1p-11 : 1 - 0x1p-8);
  return cast(draw * (call.real_or("to", 1) - from) + from, call.dtype());
}

// The slopes are also the `noise`, which only PyTorch's backward pass reads.
Results random_leaky_relu(const AtenCall& call) {
  call.ignore({"noise"});
  const Value x = call.self();
  const double lower = call.real_or("lower", 1.0 / 8);
  const double upper = call.real_or("upper", 1.0 / 3);
  const Value share = call.flag_or("training", false) ? cast(call.random(x.shape()), x.dtype()) : full_like(x, 0.5);
  const Value slopes = where(x > 0, 1, share * (upper - lower) + lower);
  return call.result_count() == 1 ? Results(x * slopes) : Results{x * slopes, slopes};
}

// The Box-Muller transform.
Results normal(const AtenCall& call) {
  const Value radius = sqrt(log(1 - draw_for_result(call)) * -2);
  const Value draw = radius * unary(Op::Cos, draw_for_result(call) * (2 * std::numbers::pi));
  const DType dtype = std::max(call.dtype(), DType::Float32);
  const Value value = cast(draw, dtype) * call.operand_or("std", dtype, 1) + call.operand_or("mean", dtype, 0);
  return cast(binary(Op::Overwrite, value * 0, value), call.dtype());  // PyTorch's gradient for both is zero
}

Results whole_numbers(const AtenCall& call) {
  const Value low = call.operand_or("low", DType::Int64, 0);
  const Value high = call.operand("high", DType::Int64);
  const auto real = [](Value x) { return cast(x, DType::Float64); };
  const auto whole = [](Value x) { return cast(x, DType::Int64); };
  const Value draw = fine_draw(call, drawn_shape(call));
  const Value narrow = low + whole(draw * real(high - low));
  constexpr double kMostNarrow = 0x1p32;
  if (uniform_value(high).value_or(HUGE_VAL) - uniform_value(low).value_or(-HUGE_VAL) <= kMostNarrow)
    return cast(narrow, call.dtype());
  // A further draw fills the gaps between the first one's values. The range may not fit in int64, but its half does.
  const Value range = real(high) - real(low);
  const Value gap = maximum(range * 0x1p-48, 2);
  const Value wide = low + whole(draw * range * 0.5) * 2 + whole(real(call.random(drawn_shape(call))) * gap);
  return cast(where(range <= kMostNarrow, narrow, where((wide >= low) & (wide < high), wide, low)), call.dtype());
}

Value exponential_draw(const AtenCall& call, const Shape& shape) {
  return -unary(Op::Log1p, -(fine_draw(call, shape) + 0x1p-49));
}

// Each draw is a place along the running total of the weights. It falls in no empty class.
Value drawn_with_replacement(const AtenCall& call, Value weights, const Dim& count) {
  const Value totals = along(Op::CumSum, weights, -1);
  const Dim classes = weights.size(-1);
  Shape shape = weights.shape();
  shape.back() = count;
  const Value places = fine_draw(call, shape) * slice(totals, -1, classes - 1, 1);
  return minimum(call.graph().add(Op::SearchSorted, {totals, places}, {{"right", flag(true)}}), classes - 1);
}

// Without replacement, each class's waiting time is exponential at the rate of its weight, and the first to come are
// drawn.
Results multinomial(const AtenCall& call) {
  const Dim count = call.dim("num_samples");
  const Value weights = cast(detach(call.self()), DType::Float64);
  require_true((call.self() >= 0) & (call.self() < HUGE_VAL),
               "multinomial is given a weight that is negative, infinite or NaN");
  require_true(reduce(Op::Max, call.self(), {-1}) > 0, "multinomial is given weights that are all zero");
  if (call.flag_or("replacement", false) || count == 1) return drawn_with_replacement(call, weights, count);
  const Value speeds = weights / exponential_draw(call, weights.shape());
  return slice(along(Op::ArgSort, speeds, -1, {{"descending", flag(true)}}), -1, 0, count);
}

constexpr ImportRule kRandomRules[] = {
    {"dropout", drop<false>, Aliasing::WhenPossible},
    {"feature_dropout", drop<true>, Aliasing::WhenPossible},
    {"native_dropout", drop_with_mask},
    {"bernoulli", bernoulli<true>},
    {"bernoulli.p bernoulli.float bernoulli.Tensor", bernoulli<false>},
    {"rand rand_like uniform", uniform},
    {"randn randn_like normal normal_functional normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor "
     "normal.float_float",
     normal},
    {"randint randint.low randint_like randint_like.low_dtype", whole_numbers},
    {"randperm",
     [](const AtenCall& call) -> Results {
       return cast(along(Op::ArgSort, fine_draw(call, {call.dim("n")}), 0), call.dtype());
     }},
    {"exponential",
     [](const AtenCall& call) -> Results {
       return cast(exponential_draw(call, drawn_shape(call)) / call.real_or("lambd", 1), call.dtype());
     }},
    {"multinomial", multinomial},
    {"rrelu rrelu_with_noise_functional", random_leaky_relu},
};

}  // namespace

Rules random_rules() { return kRandomRules; }

}  // namespace kiln::aten
