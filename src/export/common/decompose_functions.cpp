#include <cmath>
#include <numbers>

#include "export/common/decompositions.h"
#include "ir/shape_rules.h"

namespace kiln::exporting {
namespace {

using std::numbers::pi;

Value log1p(Value x) { return unary(Op::Log1p, x); }
Value expm1(Value x) { return unary(Op::Expm1, x); }
Value sin(Value x) { return unary(Op::Sin, x); }
Value cos(Value x) { return unary(Op::Cos, x); }
Value with_sign_of(Value x, Value magnitude) { return where(x < 0, -magnitude, magnitude); }
// Tells -0 from 0.
Value has_sign_bit(Value x) { return (x < 0) | (1 / x < 0); }

// Below this, float32 takes a series: the logarithm of XNNPACK, for one, has no correct digit just beside 1.
constexpr double kSeriesLimit = 0.25;

// In float64, the quotient in each of these two cancels the error of rounding `u`.
Value decompose_log1p(Value x) {
  const Value u = x + 1;
  if (x.dtype() == DType::Float64) return where(equal(u, 1) | equal(u, HUGE_VAL), x, log(u) * (x / (u - 1)));
  const Value twice = x / (x * 0.5 + 1);  // the result is 2 atanh(twice / 2)
  const Value square = twice * twice;
  return where(abs(x) < kSeriesLimit, twice * (((square * (1.0 / 448) + 1.0 / 80) * square + 1.0 / 12) * square + 1),
               log(u));
}

Value decompose_expm1(Value x) {
  const Value u = exp(x);
  if (x.dtype() == DType::Float64) return where(equal(u, 1), x, where(abs(x) < 1, (u - 1) * (x / log(u)), u - 1));
  Value series = x * (1.0 / 720);
  for (const double factorial : {120, 24, 6, 2, 1}) series = (series + 1 / factorial) * x;
  return where(abs(x) < kSeriesLimit, series, u - 1);
}

// Half of e^|x|, which is finite for a little longer than e^|x| is.
Value half_exponential(Value x) {
  const Value root = exp(abs(x) * 0.5);
  return root * 0.5 * root;
}

Value decompose_asinh(Value x) {
  const Value near_zero = log1p(abs(x) + x * x / (1 + sqrt(1 + x * x)));
  return with_sign_of(x, where(abs(x) > 0x1p28, log(abs(x)) + std::numbers::ln2, near_zero));
}

Value decompose_acosh(Value x) {
  return where(x > 0x1p28, log(x) + std::numbers::ln2, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)));
}

Value decompose_atan2(Value y, Value x) {
  const Value ratio = where(equal(y, 0) & ~is_nan(x), 0, where(equal(abs(y), abs(x)), 1, abs(y / x)));
  const Value angle = unary(Op::Atan, ratio);
  const Value upper = where(has_sign_bit(x), pi - angle, angle);
  return where(has_sign_bit(y), -upper, upper);
}

// One step from float32's answer, by the tangent of a difference, triples its digits.
Value refined_atan(Value x) {
  const Value guess = cast(unary(Op::Atan, cast(x, DType::Float32)), x.dtype());
  const Value refined = guess + (x * cos(guess) - sin(guess)) / (cos(guess) + x * sin(guess));
  return where(abs(x) > 1e18, with_sign_of(x, full_like(x, pi / 2)), refined);
}

// erf(x) = 2 / sqrt(pi) * x * exp(-x^2) * sum of (2x^2)^n / (2n + 1)!!, whose terms are all positive.
Value decompose_erf(Value x) {
  const bool is_double = x.dtype() == DType::Float64;
  const double limit = is_double ? 6 : 3.9;  // beyond it, the result rounds to 1
  const Value square = x * x;
  Value series = scalar(x.graph(), x.dtype(), 1.0);
  for (int n = is_double ? 100 : 42; n > 0; --n) series = series * square * (2.0 / (2 * n + 1)) + 1;
  const Value result = x * exp(-square) * series * (2 * std::numbers::inv_sqrtpi);
  return where(abs(x) > limit, with_sign_of(x, full_like(x, 1)), clamp(result, -1, 1));
}

// With no operator that shifts, the bits that would be lost are cleared so that a division is exact.
Value shifted_right(Value word, int bits) {
  const int64_t unit = int64_t{1} << bits;
  const auto masked = [](Value x, int64_t mask) { return binary(Op::And, x, Dim(mask)); };
  return masked(masked(word, -unit) / Dim(unit), (int64_t{1} << (64 - bits)) - 1);
}

Dim word_of(uint64_t bits) { return static_cast<int64_t>(bits); }

// These follow core/random.h.
constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

Value scrambled(Value word) {
  const auto mixed = [](Value x, int bits) { return binary(Op::Xor, x, shifted_right(x, bits)); };
  word = mixed(word + word_of(kGolden), 30) * word_of(0xbf58476d1ce4e5b9);
  return mixed(mixed(word, 27) * word_of(0x94d049bb133111eb), 31);
}

}  // namespace

std::optional<Value> decompose_function(const Rewriting& at) {
  if (at.operands.empty()) return std::nullopt;
  const Value x = at.operands[0];
  const Value y = at.operands.back();
  const bool is_whole = !is_floating(x.dtype());
  switch (at.node.op) {
    case Op::Trunc: return with_sign_of(x, unary(Op::Floor, abs(x)));
    case Op::Rsqrt: return 1 / sqrt(x);
    case Op::Log1p: return decompose_log1p(x);
    case Op::Expm1: return decompose_expm1(x);
    case Op::Tan: return sin(x) / cos(x);
    case Op::Asin: return binary(Op::Atan2, x, sqrt((1 - x) * (1 + x)));
    case Op::Acos: return binary(Op::Atan2, sqrt((1 - x) * (1 + x)), x);
    case Op::Atan: return x.dtype() == DType::Float64 ? refined_atan(x) : binary(Op::Atan2, x, full_like(x, 1));
    case Op::Atan2: return decompose_atan2(x, y);
    case Op::Sinh: return where(abs(x) < 20, (expm1(x) - expm1(-x)) * 0.5, with_sign_of(x, half_exponential(x)));
    case Op::Cosh: return half_exponential(x) + 0.25 / half_exponential(x);
    case Op::Tanh: return where(abs(x) > 20, sign(x), expm1(x * 2) / (expm1(x * 2) + 2));
    case Op::Asinh: return decompose_asinh(x);
    case Op::Acosh: return decompose_acosh(x);
    case Op::Atanh: return (log1p(x) - log1p(-x)) * 0.5;
    case Op::Erf: return decompose_erf(x);
    case Op::NotEqual: return ~equal(x, y);
    case Op::Neg: return x * -1;
    case Op::Abs: return is_whole ? std::optional(maximum(x, -x)) : std::nullopt;
    case Op::Not: return x.dtype() == DType::Bool ? std::nullopt : std::optional(-1 - x);
    case Op::Rem: return is_whole ? std::optional(x - mark_legal(Op::Div, at.operands) * y) : std::nullopt;
    case Op::Pow: return is_whole ? std::optional(power_by_squaring(x, y)) : std::nullopt;
    default: return std::nullopt;
  }
}

Value power_by_squaring(Value base, Value exponent) {
  const Shape shape = broadcast_shapes(base.shape(), exponent.shape());
  const std::optional<double> fixed = uniform_value(exponent);
  Value result = scalar(base.graph(), base.dtype(), 1.0);
  Value square = base;
  if (fixed && *fixed >= 0) {
    for (auto bits = static_cast<uint64_t>(*fixed); bits != 0; bits >>= 1, square = square * square) {
      if ((bits & 1) != 0) result = result * square;
    }
    return broadcast(result, shape);
  }
  Value bits = abs(exponent);
  for (int64_t bit = 1; bit <= std::min<int64_t>(8 * size_of(exponent.dtype()), 63); ++bit, square = square * square) {
    const Value higher = bits / 2;
    result = where(equal(bits, higher * 2), result, result * square);
    bits = higher;
  }
  if (is_floating(base.dtype())) return where(exponent < 0, 1 / result, result);
  return where((exponent < 0) & not_equal(abs(base), 1), 0, result);
}

Value decompose_random(const Rewriting& at) {
  const auto part = [&](int64_t index) { return slice(at.operands[0], 0, index, 1); };
  const Value key = scrambled(scrambled(scrambled(part(0)) + part(1)) + Dim(at.node.attributes.integer("stream")));
  const Value words = scrambled(key + iota(at.graph, product(at.node.type.shape)) * word_of(kGolden));
  return reshape(cast(shifted_right(words, 40), DType::Float32) * 0x1p-24, at.node.type.shape);
}

}  // namespace kiln::exporting
