#include <cmath>

#include "import/rules.h"

namespace kiln::aten {
namespace {

template <Op kOp>
Results function(const AtenCall& call) {
  return unary(kOp, cast(call.self(), call.dtype()));
}

template <Value (*kFormula)(Value)>
Results formula(const AtenCall& call) {
  return cast(kFormula(cast(call.self(), widened(call.dtype()))), call.dtype());
}

template <Value (*kFormula)(Value)>
Results rounding(const AtenCall& call) {
  return is_floating(call.dtype()) ? kFormula(call.self()) : call.self();
}

// Half precision works in float32, so that a Python number beside it is not rounded first.
template <Value (*kFormula)(Value, Value)>
Results combine(const AtenCall& call) {
  const DType dtype = widened(call.dtype());
  return cast(kFormula(call.operand("self", dtype), call.operand("other", dtype)), call.dtype());
}

template <Op kOp>
Value apply(Value a, Value b) {
  return binary(kOp, a, b);
}

template <Op kOp, bool kSwapped = false>
Results add(const AtenCall& call) {
  const DType dtype = widened(call.dtype());
  Value second = call.operand(kSwapped ? "self" : "other", dtype);
  if (call.has("alpha") && call.literal("alpha") != 1) second = second * call.operand("alpha", dtype);
  return cast(binary(kOp, call.operand(kSwapped ? "other" : "self", dtype), second), call.dtype());
}

Value floor_of(Value x) { return unary(Op::Floor, x); }
Value trunc_of(Value x) { return unary(Op::Trunc, x); }

Results divide(const AtenCall& call) {
  const std::string mode = call.text_or("rounding_mode", "");
  if (mode == "floor") return combine<floor_quotient>(call);
  const Value quotient = combine<apply<Op::Div>>(call).values[0];
  return mode == "trunc" && is_floating(quotient.dtype()) ? trunc_of(quotient) : quotient;
}

Results power(const AtenCall& call) {
  const Value base = call.operand("self", call.dtype());
  const std::optional<double> exponent = call.literal("exponent");
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  if (exponent == 0.5) return sqrt(base);
  if (exponent == -0.5) return rsqrt(base);
  if (exponent == -1 && base.dtype() >= DType::Float32) return 1 / base;
  if (exponent == -2 && base.dtype() >= DType::Float32) return 1 / (base * base);
  return pow(base, call.operand("exponent", call.dtype()));
}

template <Op kOp, bool kSwapped = false>
Results compare(const AtenCall& call) {
  const DType dtype = call.promoted({"self", "other"});
  return binary(kOp, call.operand(kSwapped ? "other" : "self", dtype),
                call.operand(kSwapped ? "self" : "other", dtype));
}

template <Op kOp>
Results logical(const AtenCall& call) {
  return binary(kOp, call.operand("self", DType::Bool), call.operand("other", DType::Bool));
}

Value is_infinite(Value x) { return is_floating(x.dtype()) ? equal(abs(x), kInfinity) : not_equal(x, x); }

Results clamp_between(const AtenCall& call) {
  Value x = cast(call.self(), call.dtype());
  const double low = call.has("min") ? call.literal("min").value_or(NAN) : -kInfinity;
  const double high = call.has("max") ? call.literal("max").value_or(NAN) : kInfinity;
  if (is_floating(x.dtype()) && low <= high) return clamp(x, low, high);
  if (call.has("min")) x = maximum(x, call.operand("min", x.dtype()));
  return call.has("max") ? minimum(x, call.operand("max", x.dtype())) : x;
}

Results choose(const AtenCall& call) {
  return where(call.operand("condition", DType::Bool), call.operand("self", call.dtype()),
               call.operand("other", call.dtype()));
}

Results lerp(const AtenCall& call) {
  const Value start = call.operand("self", call.dtype());
  const Value end = call.operand("end", call.dtype());
  const Value weight = call.operand("weight", call.dtype());
  return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight));
}

template <Op kOp>
Results add_combination(const AtenCall& call) {
  const DType dtype = call.dtype();
  return call.operand("self", dtype) + binary(kOp, call.operand_or("value", dtype, 1) * call.operand("tensor1", dtype),
                                              call.operand("tensor2", dtype));
}

// Its gradient is zero, as a rounding's is, rather than missing.
Value sign_of(Value x) { return is_floating(x.dtype()) ? binary(Op::Overwrite, floor_of(x), sign(x)) : sign(x); }
Value ceil_of(Value x) { return -floor_of(-x); }
Value round_of(Value x) { return unary(Op::Round, x); }
Value fraction_of(Value x) { return x - trunc_of(x); }
Value reciprocal_of(Value x) { return 1 / x; }
Value square_of(Value x) { return x * x; }
Value exp2_of(Value x) { return binary(Op::Pow, 2, x); }

constexpr ImportRule kArithmeticRules[] = {
    {"add.Tensor add.Scalar", add<Op::Add>},
    {"sub.Tensor sub.Scalar subtract.Tensor", add<Op::Sub>},
    {"rsub.Tensor rsub.Scalar", add<Op::Sub, true>},
    {"mul.Tensor mul.Scalar multiply.Tensor", combine<apply<Op::Mul>>},
    {"div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor divide.Tensor", divide},
    {"floor_divide floor_divide.Scalar floor_divide.Tensor", combine<floor_quotient>},
    {"remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", combine<python_remainder>},
    {"fmod.Tensor fmod.Scalar", combine<apply<Op::Rem>>},
    {"pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar pow.Tensor", power},
    {"atan2", combine<apply<Op::Atan2>>},
    {"maximum max.other", combine<apply<Op::Maximum>>},
    {"minimum min.other", combine<apply<Op::Minimum>>},
    {"bitwise_and.Tensor bitwise_and.Scalar __and__.Tensor __and__.Scalar", combine<apply<Op::And>>},
    {"bitwise_or.Tensor bitwise_or.Scalar __or__.Tensor __or__.Scalar", combine<apply<Op::Or>>},
    {"bitwise_xor.Tensor bitwise_xor.Scalar __xor__.Tensor __xor__.Scalar", combine<apply<Op::Xor>>},
    {"logical_and", logical<Op::And>},
    {"logical_or", logical<Op::Or>},
    {"logical_xor", logical<Op::Xor>},
    {"logical_not", [](const AtenCall& call) -> Results { return ~call.operand("self", DType::Bool); }},
    {"eq.Tensor eq.Scalar", compare<Op::Equal>},
    {"ne.Tensor ne.Scalar", compare<Op::NotEqual>},
    {"lt.Tensor lt.Scalar", compare<Op::Less>},
    {"le.Tensor le.Scalar", compare<Op::LessEqual>},
    {"gt.Tensor gt.Scalar", compare<Op::Less, true>},
    {"ge.Tensor ge.Scalar", compare<Op::LessEqual, true>},
    {"isnan", [](const AtenCall& call) -> Results { return not_equal(call.self(), call.self()); }},
    {"isinf", [](const AtenCall& call) -> Results { return is_infinite(call.self()); }},
    {"isfinite",
     [](const AtenCall& call) -> Results { return equal(call.self(), call.self()) & ~is_infinite(call.self()); }},
    {"where.self where.ScalarSelf where.ScalarOther where.Scalar", choose},
    {"masked_fill.Scalar masked_fill.Tensor",
     [](const AtenCall& call) -> Results {
       return where(call.tensor("mask"), call.operand("value", call.dtype()), call.self());
     }},
    {"clamp clamp.Tensor clip clip.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor", clamp_between},
    in_float32("lerp.Scalar lerp.Tensor", lerp),
    in_float32("addcmul", add_combination<Op::Mul>),
    in_float32("addcdiv", add_combination<Op::Div>),
    {"neg negative", function<Op::Neg>},
    {"abs absolute", function<Op::Abs>},
    {"bitwise_not", function<Op::Not>},
    {"sqrt", function<Op::Sqrt>},
    {"rsqrt", function<Op::Rsqrt>},
    {"exp", function<Op::Exp>},
    {"expm1", function<Op::Expm1>},
    {"log", function<Op::Log>},
    {"log1p", function<Op::Log1p>},
    {"sin", function<Op::Sin>},
    {"cos", function<Op::Cos>},
    {"tan", function<Op::Tan>},
    {"asin", function<Op::Asin>},
    {"acos", function<Op::Acos>},
    {"atan", function<Op::Atan>},
    {"sinh", function<Op::Sinh>},
    {"cosh", function<Op::Cosh>},
    {"tanh", function<Op::Tanh>},
    {"asinh", function<Op::Asinh>},
    {"acosh", function<Op::Acosh>},
    {"atanh", function<Op::Atanh>},
    {"erf", function<Op::Erf>},
    {"sigmoid", function<Op::Sigmoid>},
    {"floor", rounding<floor_of>},
    {"ceil", rounding<ceil_of>},
    {"round", rounding<round_of>},
    {"trunc", rounding<trunc_of>},
    {"frac", formula<fraction_of>},
    {"sign sgn", formula<sign_of>},
    {"reciprocal", formula<reciprocal_of>},
    {"square", formula<square_of>},
    {"log2", function<Op::Log2>},
    {"log10", function<Op::Log10>},
    {"exp2", formula<exp2_of>},
};

// Where the truncated remainder has the wrong sign for Python's rule.
Value overshoots(Value remainder, Value divisor) {
  return not_equal(remainder, 0) & not_equal(remainder < 0, divisor < 0);
}

}  // namespace

Value python_remainder(Value a, Value b) {
  const Value remainder = binary(Op::Rem, a, b);
  return where(overshoots(remainder, b), remainder + b, remainder);
}

Value floor_quotient(Value a, Value b) {
  const Value remainder = binary(Op::Rem, a, b);
  const Value quotient = (a - remainder) / b - cast(overshoots(remainder, b), a.dtype());
  if (!is_floating(a.dtype())) return quotient;
  // A zero takes the sign of the true quotient.
  return unary(Op::Round, where(equal(b, 0), a / b, where(equal(quotient, 0), a / b * 0, quotient)));
}

Rules arithmetic_rules() { return kArithmeticRules; }

}  // namespace kiln::aten
