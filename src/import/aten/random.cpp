// The draws have PyTorch's distributions, but come from Kiln's own generator.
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

template <bool kFromSelf>
Results bernoulli(const AtenCall& call) {
  const Value probability = call.operand_or(kFromSelf ? "self" : "p", DType::Float32, 0.5);
  return cast(call.random(drawn_shape(call)) < probability, call.dtype());
}

Results uniform(const AtenCall& call) {
  const double from = call.real_or("from", 0);
  Value draw = call.random(drawn_shape(call));
  // Rounding to a narrower type could otherwise reach 1.
  if (call.dtype() < DType::Float32) draw = minimum(draw, call.dtype() == DType::Float16 ? 1 - 0x1p-11 : 1 - 0x1p-8);
  return cast(draw * (call.real_or("to", 1) - from) + from, call.dtype());
}

// The Box-Muller transform.
Results normal(const AtenCall& call) {
  const Value radius = sqrt(log(1 - call.random(drawn_shape(call))) * -2);
  const Value draw = radius * unary(Op::Cos, call.random(drawn_shape(call)) * (2 * std::numbers::pi));
  return cast(draw * call.real_or("std", 1) + call.real_or("mean", 0), call.dtype());
}

constexpr ImportRule kRules[] = {
    {"dropout", drop<false>, Aliasing::WhenPossible},
    {"feature_dropout", drop<true>, Aliasing::WhenPossible},
    {"native_dropout", drop_with_mask},
    {"bernoulli", bernoulli<true>},
    {"bernoulli.p bernoulli.float bernoulli.Tensor", bernoulli<false>},
    {"rand rand_like uniform", uniform},
    {"randn randn_like normal normal_functional", normal},
};

}  // namespace

Rules random_rules() { return kRules; }

}  // namespace kiln::aten
