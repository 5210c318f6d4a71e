// At kinks and ties these follow PyTorch 2.15.
#include <cmath>
#include <numbers>

#include "autodiff/backward.h"

namespace kiln {
namespace {

[[noreturn]] void refuse(Op op) { fail<UnsupportedError>("The operator {} has no gradient.", op); }

// A normalised value is one multiply-add from its input, which is kept anyway, so it is not worth keeping too.
// The attribute stops the copy from being merged with the original.
Value recomputed(Value x) {
  if (x.op() != Op::Normalize) return x;
  std::vector<Value> operands;
  for (NodeId id : x.node().operands) operands.emplace_back(x.graph(), id);
  return x.graph().add(Op::Normalize, operands, {{"recomputed", flag(true)}});
}

Value through_unary(Op op, Value g, Value x, Value y) {
  switch (op) {
    case Op::Neg: return -g;
    case Op::Abs: return g * sign(x);
    case Op::Sqrt: return g / (2 * y);
    case Op::Rsqrt: return -0.5 * g * (y * y * y);
    case Op::Exp: return g * y;
    case Op::Expm1: return g * (y + 1);
    case Op::Log: return g / x;
    case Op::Log2: return g / (x * std::numbers::ln2);
    case Op::Log10: return g / (x * std::numbers::ln10);
    case Op::Log1p: return g / (x + 1);
    case Op::Sin: return g * unary(Op::Cos, x);
    case Op::Cos: return g * -unary(Op::Sin, x);
    case Op::Tan: return g * (1 + y * y);
    case Op::Asin: return g * rsqrt(1 - x * x);
    case Op::Acos: return g * -rsqrt(1 - x * x);
    case Op::Atan: return g / (1 + x * x);
    case Op::Sinh: return g * unary(Op::Cosh, x);
    case Op::Cosh: return g * unary(Op::Sinh, x);
    case Op::Tanh: return g * (1 - y * y);
    case Op::Asinh: return g * rsqrt(x * x + 1);
    case Op::Acosh: return g * rsqrt(x * x - 1);
    case Op::Atanh: return g / (1 - x * x);
    case Op::Erf: return g * exp(-(x * x)) * (2 * std::numbers::inv_sqrtpi);
    case Op::Sigmoid: return g * (y * (1 - y));
    case Op::Silu: return g * unary(Op::SiluGrad, recomputed(x));
    case Op::Gelu: return g * unary(Op::GeluGrad, recomputed(x));
    case Op::HardSwish: return where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g));
    case Op::Cast: return g;
    case Op::Floor:
    case Op::Round:
    case Op::Trunc: return full_like(x, 0);
    default: refuse(op);
  }
}

// A derivative of several steps is rounded once, when it is contributed.
Value working(Op op, Value x) {
  const bool is_one_step = op == Op::Neg || op == Op::Cast || op == Op::Add || op == Op::Sub || op == Op::Mul;
  return is_one_step ? x : widened(x);
}

void unary_rule(const Backward& back) {
  const Op op = back.result().op();
  back.contribute(
      0, through_unary(op, working(op, back.incoming()), working(op, back.input(0)), working(op, back.result())));
}

// The result shows where the bounds held as well as the input does, and using it lets a layer apply the clamp itself.
void clamp_rule(const Backward& back) {
  const Value seen = back.input(0).op() == Op::Normalize ? recomputed(back.input(0)) : back.result();
  const double min = back.attributes().real("min");
  const double max = back.attributes().real("max");
  Value gradient = back.incoming();
  if (min > -HUGE_VAL) gradient = where(seen <= min, 0, gradient);
  if (max < HUGE_VAL) gradient = where(seen >= max, 0, gradient);
  back.contribute(0, gradient);
}

std::pair<Value, Value> through_binary(Op op, Value g, Value a, Value b, Value y) {
  const auto share = [&](Value loses) { return where(loses, 0, where(equal(a, b), g * 0.5, g)); };
  switch (op) {
    case Op::Add: return {g, g};
    case Op::Sub: return {g, -g};
    case Op::Mul: return {g * b, g * a};
    // Reusing y avoids b * b, which overflows long before the gradient does.
    case Op::Div: return {g / b, -g * (y / b)};
    case Op::Rem: return {g, -g * unary(Op::Trunc, a / b)};
    case Op::Pow:
      return {where(equal(b, 0), 0, g * (b * pow(a, b - 1))), g * where(equal(a, 0) & (b >= 0), 0, y * log(a))};
    case Op::Maximum: return {share(a < b), share(b < a)};
    case Op::Minimum: return {share(a > b), share(b > a)};
    case Op::Atan2: {
      const Value radius = a * a + b * b;
      const Value scaled = where(equal(radius, 0), 0, g / radius);
      return {scaled * b, scaled * -a};
    }
    default: refuse(op);
  }
}

void binary_rule(const Backward& back) {
  const Op op = back.result().op();
  const auto [left, right] = through_binary(op, working(op, back.incoming()), working(op, back.input(0)),
                                            working(op, back.input(1)), working(op, back.result()));
  back.contribute(0, left);
  back.contribute(1, right);
}

void where_rule(const Backward& back) {
  back.contribute(1, where(back.input(0), back.incoming(), 0));
  back.contribute(2, where(back.input(0), 0, back.incoming()));
}

}  // namespace

GradientRule pointwise_gradient(Op op) {
  if (has_trait(op, Trait::Function) || op == Op::Cast || op == Op::Silu || op == Op::Gelu || op == Op::HardSwish)
    return unary_rule;
  if (has_trait(op, Trait::Arithmetic | Trait::BinaryFunction)) return binary_rule;
  if (op == Op::Overwrite) return [](const Backward& back) { back.contribute(0, back.incoming()); };
  if (op == Op::Clamp) return clamp_rule;
  return op == Op::Where ? where_rule : nullptr;
}

}  // namespace kiln
