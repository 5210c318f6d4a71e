// Functions that no target has, as series in float64 or minimax polynomials in float32; and those that look at signs
// and bits.
#include <cmath>
#include <numbers>

#include "import/rules.h"

namespace kiln::aten {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;

// The asymptotic series are accurate to 1e-14 from here up.
constexpr int kShift = 10;

template <Value (*kFormula)(Value)>
Results in_double(const AtenCall& call) {
  return cast(kFormula(cast(call.self(), DType::Float64)), call.dtype());
}

// The float32 formula gives only the value, since the slope of a fitted polynomial is less accurate. `kCarrier` is any
// function with the true derivative at `x`, and may use the value.
template <Value (*kWide)(Value), Value (*kNarrow)(Value), Value (*kCarrier)(Value x, Value y)>
Results by_precision(const AtenCall& call) {
  if (call.dtype() == DType::Float64) return in_double<kWide>(call);
  const Value x = cast(call.self(), DType::Float32);
  const Value y = kNarrow(detach(x));
  return cast(binary(Op::Overwrite, kCarrier(x, y), y), call.dtype());
}

// The coefficients go from the highest power down.
Value polynomial(Value x, std::initializer_list<double> coefficients) {
  Value total = scalar(x.graph(), x.dtype(), *coefficients.begin());
  for (double coefficient : std::span(coefficients).subspan(1)) total = total * x + coefficient;
  return total;
}

// In the tail, where 1 - erf has no digits left, Laplace's continued fraction.
Value complementary_erf(Value x) {
  const Value in_tail = x > 2.5;
  const Value far = where(in_tail, minimum(x, 30), 3);
  Value fraction = far;
  for (int term = 36; term > 0; --term) fraction = far + (0.5 * term) / fraction;
  return where(in_tail, exp(-(far * far)) * inv_sqrtpi / fraction, 1 - unary(Op::Erf, x));
}

// The square in the exponent is split, so that its large part is exact.
Value complementary_erf32(Value x) {
  const Value size = minimum(abs(x), 10.5);
  const Value divisor = size * 0.5 + 1;
  const Value u = size / divisor;
  const Value fitted = u * polynomial(u, {-0.00013997788, 0.000885161039, -0.0017091736, 0.000898216225, -0.00168001331,
                                          0.00185690837, 0.012121949, 0.0201587774, -0.0758066862, -0.628379239});
  const Value high = unary(Op::Round, size * 256) * 0x1p-8;
  const Value tail = exp((high - size) * (high + size) + fitted) / divisor * exp(-high * high);
  return where(x < 0, 2 - tail, tail);
}

Value erfc_carrier(Value x, Value /*y*/) { return -unary(Op::Erf, x); }

// Newton's method from Winitzki's approximation. The last step alone carries the gradient, and that exactly.
Value inverse_erf(Value x) {
  constexpr double kShape = 0.147;
  const Value logarithm = unary(Op::Log1p, -x) + unary(Op::Log1p, x);
  const Value middle = 2 / (pi * kShape) + logarithm * 0.5;
  Value y = sign(x) * sqrt(abs(sqrt(middle * middle - logarithm / kShape) - middle));
  for (int step = 0; step < 5; ++step) {
    y = detach(y);
    const Value residual =
        where(abs(y) > 2, sign(x) * ((1 - abs(x)) - complementary_erf(abs(y))), unary(Op::Erf, y) - x);
    y = y - residual * exp(y * y) * (0.5 / inv_sqrtpi);
  }
  return where(equal(abs(x), 1), sign(x) * HUGE_VAL, y);
}

// Polynomials in the variables that Giles proposed.
Value inverse_erf32(Value x) {
  const Value w = -log((1 - x) * (1 + x));
  const Value middle = polynomial(w - 2, {6.84955183e-08, 2.16211775e-07, -4.88537148e-06, 7.86784029e-06,
                                          0.000215979319, -0.00169245624, -0.00196818275, 0.249768159, 1.37721522});
  const Value tail =
      polynomial(sqrt(w) - 3, {0.000118999653, -0.000324362509, -5.0455192e-05, 0.00150223938, -0.00360658326,
                               0.00568070499, -0.00763439697, 0.00944603645, 1.00167476, 2.83297679});
  return x * where(w < 4, middle, abs(tail));  // the tail's polynomial is infinite at the ends, with either sign
}

Value inverse_erf_carrier(Value x, Value y) { return x * (exp(y * y) * (0.5 / inv_sqrtpi)); }

Value is_pole(Value x) { return (x <= 0) & equal(x, unary(Op::Floor, x)); }
// From the nearest whole number, which is exact on both sides of it.
Value angle_in_period(Value x) { return (x - unary(Op::Round, x)) * pi; }

// Stirling's series, reached by the recurrence and, below zero, by reflection.
Value log_gamma(Value x) {
  const Value reflects = x < 0;
  const Value start = where(reflects, 1 - x, x);
  const Value is_small = start < kShift;
  const Value least = where(is_small, start, 1);
  Value factors = least;
  for (int step = 1; step < kShift; ++step) factors = factors * (least + step);
  const Value skipped = where(is_small, log(factors), 0);
  const Value z = where(is_small, start + kShift, start);
  const Value series =
      polynomial(1 / (z * z), {-691.0 / 360360, 1.0 / 1188, -1.0 / 1680, 1.0 / 1260, -1.0 / 360, 1.0 / 12});
  const Value direct = (z - 0.5) * log(z) - z + 0.5 * std::log(2 * pi) + series / z - skipped;
  const Value reflected = std::log(pi) - log(abs(unary(Op::Sin, angle_in_period(where(reflects, x, 0.5))))) - direct;
  const Value exact = binary(Op::Overwrite, direct, where(equal(x, 1) | equal(x, 2), 0, direct));
  return where(is_pole(x) | equal(x, HUGE_VAL), HUGE_VAL, where(reflects, reflected, exact));
}

Value digamma(Value x) {
  const Value reflects = x < 0;
  Value z = where(reflects, 1 - x, x);
  Value skipped = full_like(x, 0);
  for (int step = 0; step < kShift; ++step, z = z + 1) skipped = skipped + 1 / z;
  const Value series =
      polynomial(1 / (z * z), {-691.0 / 32760, 1.0 / 132, -1.0 / 240, 1.0 / 252, -1.0 / 120, 1.0 / 12, 0});
  const Value direct = log(z) - 0.5 / z - series - skipped;
  const Value reflected = direct - pi / unary(Op::Tan, angle_in_period(where(reflects, x, 0.5)));
  return where(reflects, where(is_pole(x), NAN, reflected), direct);
}

// Up to 4 the zeros at 1 and 2 are factored out, and from there on it is Stirling's series. Below a half, and for
// a negative number, it comes from the value at 1 + |x|.
Value log_gamma32(Value x) {
  const Value z = abs(x);
  const Value is_tiny = z < 0.5;
  const Value less_one = where(is_tiny, z, z - 1);
  const Value fitted = polynomial((less_one - 0.5) / (less_one + 2.5),
                                  {0.101335189, -0.0936003944, 0.029319048, -0.057222638, 0.0670382705, -0.094342855,
                                   0.0851033788, -0.150754274, 0.128327373, -0.437880289, 0.483128935});
  const Value near = fitted * less_one * (less_one - 1) + 0.0;  // never -0
  const Value inverse = 1 / z;
  const Value series =
      polynomial(inverse * inverse, {1.0 / 1260, -1.0 / 360, 1.0 / 12}) * inverse + 0.5 * (std::log(2 * pi) - 1);
  const Value logarithm = log(z);
  const Value shifted = where(z < 4, near, (logarithm - 1) * (z - 0.5) + series);
  const Value positive = where(is_tiny, shifted - logarithm, shifted);
  const Value fraction = abs(unary(Op::Sin, angle_in_period(x))) * (1 / pi);
  const Value reflected = -log(fraction) - where(is_tiny, shifted, shifted + logarithm);
  return where(x < 0, where(z >= 0x1p23, HUGE_VAL, reflected), positive);
}

Value log_gamma_carrier(Value x, Value /*y*/) { return x * cast(digamma(cast(detach(x), DType::Float64)), x.dtype()); }

// The mean of exp(x cos t) over a half turn. The midpoint rule is exact to rounding wherever the result is finite.
Value scaled_bessel_i0(Value x) {
  constexpr int kPoints = 128;
  const Value angles = (cast(iota(x.graph(), kPoints), DType::Float64) + 0.5) * (pi / kPoints);
  return squeeze(mean(exp(unsqueeze(abs(x), -1) * (unary(Op::Cos, angles) - 1)), {-1}), {-1});
}

Value bessel_i0(Value x) { return where(abs(x) < HUGE_VAL, maximum(scaled_bessel_i0(x), 1e-300), NAN) * exp(abs(x)); }

Results kaiser_window(const AtenCall& call) {
  const Dim size = call.dim("window_length");
  const Value beta = call.operand_or("beta", DType::Float64, 12);
  const Value at =
      cast(iota(call.graph(), size), DType::Float64) * 2 / max(call.flag_or("periodic", true) ? size : size - 1, 1) - 1;
  const Value values = bessel_i0(beta * sqrt(abs(1 - at * at))) / bessel_i0(beta);
  return cast(where(scalar(call.graph(), DType::Int64, size) > 1, values, 1), call.dtype());
}

Results real_angle(const AtenCall& call) {
  const Value x = cast(call.self(), call.dtype());
  return where(x < 0, pi, where(equal(x, x), 0, x));
}

Value sign_bit(Value x) { return is_floating(x.dtype()) ? unary(Op::SignBit, x) : x < 0; }

Results copy_sign(const AtenCall& call) {
  const Value size = abs(call.operand("self", call.dtype()));
  return where(sign_bit(call.operand("other", call.dtype())), -size, size);
}

Value sinc(Value x) {
  const Value angle = where(equal(x, 0), 1, x) * pi;
  return where(equal(x, 0), 1, unary(Op::Sin, angle) / angle);
}

// PyTorch's decomposition is constant where `self` is zero, and so has no gradient there.
template <Op kLog>
Results times_logarithm(const AtenCall& call) {
  const Value x = call.operand("self", call.dtype());
  const Value y = call.operand("other", call.dtype());
  const Value vanishes = equal(x, 0) & (y <= (kLog == Op::Log ? 0 : -1));
  const Value product = x * unary(kLog, where(vanishes, 1, y));
  return binary(Op::Overwrite, where(vanishes, 0, product), where(equal(x, 0) & equal(y, y), 0, product));
}

template <bool kLargest>
Results extreme_of_numbers(const AtenCall& call) {
  const Value a = call.operand("self", call.dtype());
  const Value b = call.operand("other", call.dtype());
  return where(not_equal(b, b) | (kLargest ? a >= b : a <= b), a, b);
}

// A count outside the dtype's width shifts every bit out.
template <bool kLeft>
Results shift(const AtenCall& call) {
  const Value x = cast(call.operand("self", call.dtype()), DType::Int64);
  const Value count = cast(call.operand("other", call.dtype()), DType::Int64);
  const Dim bits = 8 * size_of(call.dtype());
  const Value fits = (count >= 0) & (count < (kLeft ? bits : min(bits, 63)));
  const Value factor = binary(Op::Pow, 2, where(fits, count, 0));
  return cast(kLeft ? where(fits, x * factor, 0) : where(fits, floor_quotient(x, factor), -cast(x < 0, DType::Int64)),
              call.dtype());
}

// A power of two that brings `a` and `b` to where their squares neither overflow nor vanish.
Value range_scale(Value a, Value b) {
  const bool is_double = a.dtype() == DType::Float64;
  const double limit = is_double ? 0x1p450 : 0x1p50;
  const Value top = detach(maximum(abs(a), abs(b)));
  const Value one = scalar(a.graph(), a.dtype(), 1.0);
  return where(top > limit, is_double ? 0x1p-600 : 0x1p-70, where(top < 1 / limit, is_double ? 0x1p600 : 0x1p90, one));
}

constexpr ImportRule kSpecialRules[] = {
    {"erfc special_erfc", by_precision<complementary_erf, complementary_erf32, erfc_carrier>},
    {"erfinv special_erfinv", by_precision<inverse_erf, inverse_erf32, inverse_erf_carrier>},
    {"lgamma special_gammaln", by_precision<log_gamma, log_gamma32, log_gamma_carrier>},
    {"digamma special_digamma special_psi", in_double<digamma>},
    {"i0 special_i0", in_double<bessel_i0>},
    {"kaiser_window kaiser_window.periodic kaiser_window.beta", kaiser_window},
    {"angle", real_angle},
    {"signbit", [](const AtenCall& call) -> Results { return sign_bit(call.self()); }},
    {"copysign.Tensor copysign.Scalar", copy_sign},
    in_float32("hypot",
               [](const AtenCall& call) -> Results {
                 return hypotenuse(call.operand("self", call.dtype()), call.operand("other", call.dtype()));
               }),
    in_float32("sinc special_sinc",
               [](const AtenCall& call) -> Results { return sinc(cast(call.self(), call.dtype())); }),
    in_float32("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other special_xlogy special_xlogy.self_scalar "
               "special_xlogy.other_scalar",
               times_logarithm<Op::Log>),
    in_float32("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar", times_logarithm<Op::Log1p>),
    {"fmax", extreme_of_numbers<true>},
    {"fmin", extreme_of_numbers<false>},
    {"bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar", shift<true>},
    {"bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar", shift<false>},
};

}  // namespace

// With a gradient of zero at zero.
Value hypotenuse(Value a, Value b) {
  const Value scale = range_scale(widened(a), widened(b));
  const Value x = widened(a) * scale;
  const Value y = widened(b) * scale;
  const Value square = x * x + y * y;
  const Value length = where(equal(square, 0), 0, sqrt(where(equal(square, 0), 1, square))) / scale;
  return cast(where(equal(abs(a), HUGE_VAL) | equal(abs(b), HUGE_VAL), HUGE_VAL, length), a.dtype());
}

Rules special_rules() { return kSpecialRules; }

}  // namespace kiln::aten
