#include "import/rules.h"

namespace kiln::aten {

Value log_sigmoid(Value x) { return minimum(x, 0) - unary(Op::Log1p, exp(-abs(x))); }

namespace {

Value bounded(Value x, double min, double max) {
  if (is_floating(x.dtype())) return clamp(x, min, max);
  return max < kInfinity ? minimum(maximum(x, min), max) : maximum(x, min);
}

// Integer bounds stay integers, since a double holds only 53 bits of them.
Results hard_tanh(const AtenCall& call) {
  const Value x = call.self();
  if (is_floating(x.dtype())) return clamp(x, call.real_or("min_val", -1), call.real_or("max_val", 1));
  const bool is_below_range = x.dtype() == DType::UInt8 && call.real_or("min_val", -1) < 0;
  return minimum(is_below_range ? x : maximum(x, call.operand_or("min_val", x.dtype(), -1)),
                 call.operand_or("max_val", x.dtype(), 1));
}

// Each branch sees only the inputs that choose it, so the other cannot overflow and poison the gradient.
Value exponential_unit(Value x, double alpha, double scale, double input_scale) {
  const Value positive = x > 0;
  return where(positive, x * scale, unary(Op::Expm1, where(positive, 0, x) * input_scale) * (alpha * scale));
}

Value soft_plus(Value x, double beta, double threshold) {
  const Value linear = x * beta > threshold;
  return where(linear, x, unary(Op::Log1p, exp(where(linear, 0, x) * beta)) / beta);
}

// tanh(softplus(x)) is a quotient in e^x, which is one to rounding from 20 up.
Value mish(Value x) {
  const Value power = exp(clamp(x, -kInfinity, 20));
  const Value excess = power * (power + 2);
  return x * (excess / (excess + 2));
}

Results gelu(const AtenCall& call) {
  return unary(call.text_or("approximate", "none") == "tanh" ? Op::GeluTanh : Op::Gelu, call.self());
}

Results leaky_relu(const AtenCall& call) {
  const Value x = call.self();
  return where(x > 0, x, x * call.real_or("negative_slope", 0.01));
}

Results parametric_relu(const AtenCall& call) {
  const Value x = call.self();
  const Value slope = x.rank() < 2 ? reshape(call.tensor("weight"), {}) : spread(call.tensor("weight"), 1, x.rank());
  return where(x > 0, x, x * slope);
}

Results gated_linear_unit(const AtenCall& call) {
  const Value x = call.self();
  const int64_t axis = call.integer_or("dim", -1);
  const Dim half = floor_divide(x.size(axis), 2);
  return slice(x, axis, 0, half) * sigmoid(slice(x, axis, half, half));
}

template <Op kOp, bool kSafe = false>
Results softmax(const AtenCall& call) {
  const Value x = cast(call.self(), call.dtype());
  const int64_t axis = call.integer("dim");
  return reshape(along(kOp, with_an_axis(x), axis, {{"safe", flag(kSafe)}}), x.shape());
}

constexpr ImportRule kActivationRules[] = {
    {"relu", [](const AtenCall& call) -> Results { return bounded(call.self(), 0, kInfinity); }},
    {"relu6", [](const AtenCall& call) -> Results { return bounded(call.self(), 0, 6); }},
    {"hardtanh", hard_tanh},
    in_float32("hardsigmoid", [](const AtenCall& call) -> Results { return clamp(call.self() + 3, 0, 6) / 6; }),
    {"hardswish", [](const AtenCall& call) -> Results { return unary(Op::HardSwish, call.self()); }},
    {"silu", [](const AtenCall& call) -> Results { return unary(Op::Silu, call.self()); }},
    in_float32("mish", [](const AtenCall& call) -> Results { return mish(call.self()); }),
    {"gelu", gelu},
    in_float32("leaky_relu", leaky_relu),
    {"prelu", parametric_relu},
    in_float32("elu",
               [](const AtenCall& call) -> Results {
                 return exponential_unit(call.self(), call.real_or("alpha", 1), call.real_or("scale", 1),
                                         call.real_or("input_scale", 1));
               }),
    in_float32("selu",
               [](const AtenCall& call) -> Results {
                 return exponential_unit(call.self(), 1.6732632423543772, 1.0507009873554805, 1);
               }),
    in_float32("celu",
               [](const AtenCall& call) -> Results {
                 return exponential_unit(call.self(), call.real_or("alpha", 1), 1, 1 / call.real_or("alpha", 1));
               }),
    in_float32("softplus",
               [](const AtenCall& call) -> Results {
                 return soft_plus(call.self(), call.real_or("beta", 1), call.real_or("threshold", 20));
               }),
    in_float32("log_sigmoid", [](const AtenCall& call) -> Results { return log_sigmoid(call.self()); }),
    in_float32("threshold",
               [](const AtenCall& call) -> Results {
                 return where(call.self() <= call.operand("threshold", call.dtype()),
                              call.operand("value", call.dtype()), call.self());
               }),
    in_float32("glu", gated_linear_unit),
    {"softmax.int _softmax", softmax<Op::Softmax>},
    {"_safe_softmax", softmax<Op::Softmax, true>},
    {"log_softmax.int _log_softmax", softmax<Op::LogSoftmax>},
};

}  // namespace

Rules activation_rules() { return kActivationRules; }

}  // namespace kiln::aten
