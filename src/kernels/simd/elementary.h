#pragma once

#include "kernels/simd/numbers.h"

// The elementary functions, for vectors of float32 and of float64. Each reduces its argument to a short interval and
// evaluates a Chebyshev fit there. None relies on fused multiply-adds, and no lane's result depends on another lane.
namespace kiln::kernels::KILN_ISA {

/// Coefficients go from the highest power down. A constant's high part is exact in a product with an exponent.
template <class Real>
struct Constants;

// clang-format off
template <>
struct Constants<float> {
  static constexpr int kFractionBits = 23;
  static constexpr int kBias = 127;
  static constexpr float kLeastNormal = 0x1p-126F;
  /// Just past where e^x vanishes and where half of it overflows.
  static constexpr float kLeastExponent = -104.5F, kMostExponent = 89.6F;
  static constexpr float kLn2High = 0x1.62e4p-1F, kLn2Low = 0x1.7f7d1cp-20F;
  static constexpr float kLog2High = 0x1.344p-2F, kLog2Low = 0x1.3509f6p-18F;
  /// (e^r - 1 - r) / r^2, for |r| up to ln(2) / 2.
  static constexpr float kExp[] = {0.001392618181F, 0.00836317763F, 0.04166655463F, 0.16666577F, 0.5F};
  /// (2 atanh(s) / s - 2) / z, in z = s^2, for |s| up to 0.172.
  static constexpr float kLog[] = {0.2333057433F, 0.2855081688F, 0.4000012187F, 0.6666666655F};
  /// (sin(r) / r - 1) / z and (cos(r) - 1 + z / 2) / z^2, in z = r^2, for |r| up to pi / 4.
  static constexpr float kSin[] = {-0.0001958782977F, 0.008332747988F, -0.1666666466F};
  static constexpr float kCos[] = {2.454788084e-05F, -0.001388830275F, 0.04166666466F};
  /// (atan(t) / t - 1) / z, in z = t^2, for |t| up to 1.
  static constexpr float kAtan[] = {-0.002386997317F, 0.01350777143F, -0.03587153898F, 0.06250169445F, -0.0865688043F,
                                    0.1103376412F, -0.1427856875F, 0.1999973933F, -0.3333333173F};
};

template <>
struct Constants<double> {
  static constexpr int kFractionBits = 52;
  static constexpr int kBias = 1023;
  static constexpr double kLeastNormal = 0x1p-1022;
  static constexpr double kLeastExponent = -746, kMostExponent = 710.6;
  static constexpr double kLn2High = 0x1.62e42fefa2p-1, kLn2Low = 0x1.9ef35793c7673p-41;
  static constexpr double kLog2High = 0x1.34413509f6p-2, kLog2Low = 0x1.9fef311f12b35p-42;
  static constexpr double kExp[] = {
      2.0914685167619192e-09, 2.5105214474751413e-08, 2.7557273647430605e-07, 2.7557255406285044e-06,
      2.4801587325544344e-05, 0.00019841269874815834, 0.001388888888888375, 0.008333333333326136, 0.04166666666666667,
      0.1666666666666667, 0.5};
  static constexpr double kLog[] = {0.14616576421689886, 0.15331711346668644, 0.18182889433757676, 0.22222211130560723,
                                    0.28571428626001427, 0.3999999999989945, 0.666666666666667};
  static constexpr double kSin[] = {1.5918095236696045e-10, -2.505113137221863e-08, 2.7557316100283695e-06,
                                    -0.000198412698367542, 0.008333333333330946, -0.16666666666666666};
  static constexpr double kCos[] = {-1.1382611119025487e-11, 2.0876145972635077e-09, -2.755731727031051e-07,
                                    2.480158729876295e-05, -0.0013888888888887395, 0.041666666666666664};
  static constexpr double kAtan[] = {
      -1.1832505417458077e-05, 0.00013687248531380763, -0.0007518472526925902, 0.0026229778918920284,
      -0.006575683344123301, 0.012756172907652435, -0.02023870698634692, 0.027567942297304703, -0.033750132001593,
      0.03872640214041231, -0.04308119655329895, 0.047520867735764714, -0.052612657357094084, 0.05882074956371286,
      -0.06666636435777691, 0.07692305354678655, -0.09090908969557403, 0.11111111107234799, -0.14285714285648404,
      0.19999999999999554, -0.3333333333333333};
  /// erf(x) / x in x^2, for |x| up to 1; and erfc(x) e^(x^2) in (x - 3) / (x + 3), for x from 1 to 6.
  static constexpr double kErf[] = {
      -7.795898826998504e-10, 1.3720064546775592e-08, -1.620848380187118e-07, 1.6447424703317288e-06,
      -1.4924736907419654e-05, 0.00012055294904839707, -0.0008548325975389692, 0.0052239776071164225,
      -0.02686617064323777, 0.11283791670945006, -0.37612638903183543, 1.1283791670955126};
  static constexpr double kErfc[] = {
      1.2801900862962662e-06, 2.023603179641757e-06, -8.008021319412685e-06, -1.284889451252353e-05,
      6.406182073530546e-05, 4.525472635483354e-05, -0.0005970623517093284, 0.0007077464443901538,
      0.004269136347508256, -0.024392499318273194, 0.07166583719774874, -0.15011593650078744, 0.24560380171233195,
      -0.32623356004303716, 0.17900115118138996};
};
// clang-format on

template <class V>
using ConstantsOf = Constants<NumberOf<V>>;

template <class V>
KILN_INLINE V real(double number) {
  return filled<V>(static_cast<NumberOf<V>>(number));
}

constexpr double kPi = 3.141592653589793;
/// Numbers from here up are whole.
template <class V>
constexpr NumberOf<V> kWhole = int64_t{1} << ConstantsOf<V>::kFractionBits;
/// Adding it to a small number leaves the nearest whole number in the low bits.
template <class V>
constexpr NumberOf<V> kShifter = kWhole<V> * 1.5F;

// The even and the odd powers make two chains, which halves the latency.
template <class V, class Real, int kCount>
KILN_INLINE V series(V x, const Real (&coefficients)[kCount]) {
  V sums[2] = {real<V>(coefficients[0]), real<V>(coefficients[1])};
  KILN_UNROLL
  for (int i = 2; i < kCount; ++i) sums[i % 2] = sums[i % 2] * (x * x) + real<V>(coefficients[i]);
  return sums[kCount % 2] * x + sums[1 - kCount % 2];
}

template <class V>
KILN_INLINE Mask<V> has_sign_bit(V x) {
  return with_sign_of(x, real<V>(1)) < 0;
}

/// Negates the lanes whose `bits` have the lowest one set.
template <class V>
KILN_INLINE V negated_if_odd(V x, Bits<V> bits) {
  return bit_cast<V>(bit_cast<Bits<V>>(x) ^ bits << (8 * sizeof(NumberOf<V>) - 1));
}

/// Puts the C library's answer in the `chosen` lanes, for what is too rare to deserve vector code.
template <class V, class Function>
KILN_INLINE V with_exact_lanes(V result, Mask<V> chosen, Function function) {
  if (__builtin_expect(any(chosen), 0)) {
    _Pragma("GCC unroll 1") for (int i = 0; i < kLanesOf<NumberOf<V>>; ++i) {
      if (chosen[i] != 0) result[i] = static_cast<NumberOf<V>>(function(i));
    }
  }
  return result;
}

// Rounding.

template <class V>
KILN_INLINE V nearest_whole(V x) {
  const V size = magnitude(x);
  return size < kWhole<V> ? with_sign_of(x, magnitude((size + kWhole<V>)-kWhole<V>)) : x;
}

template <class V>
KILN_INLINE V rounded_down(V x) {
  const V nearest = nearest_whole(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class V>
KILN_INLINE V truncated(V x) {
  return with_sign_of(x, rounded_down(magnitude(x)));
}

/// Exact: with the divisor in two halves and a short quotient, no product or difference rounds.
KILN_INLINE Doubles truncated_remainder(Doubles dividend, Doubles divisor) {
  const Doubles a = magnitude(dividend);
  const Doubles b = magnitude(divisor);
  const Doubles quotient = (a / b + 0x1p52) - 0x1p52;
  const auto high = bit_cast<Doubles>(bit_cast<Bits<Doubles>>(b) >> 27 << 27);
  const Doubles rest = (a - quotient * high) - quotient * (b - high);
  const Doubles result = with_sign_of(dividend, a < b ? a : (rest < 0 ? rest + b : rest));
  return with_exact_lanes(result, ~((quotient < 0x1p24) & (a < 0x1p1023)),
                          [&](int i) { return __builtin_fmod(dividend[i], divisor[i]); });
}

KILN_INLINE Vec truncated_remainder(Vec dividend, Vec divisor) {
  const Widened a = widen(dividend);
  const Widened b = widen(divisor);
  return narrow(truncated_remainder(a.low, b.low), truncated_remainder(a.high, b.high));
}

// Exponentials and logarithms. A `Grade` of float gives a vector of float64 the shorter series.

/// 2^(n + offset), from n + kShifter.
template <class V>
KILN_INLINE V two_to_whole(V shifted, int offset = 0) {
  return bit_cast<V>((bit_cast<Bits<V>>(shifted) + (ConstantsOf<V>::kBias + offset)) << ConstantsOf<V>::kFractionBits);
}

/// e^x = 2^n (1 + excess)
template <class V>
struct Exponential {
  V shifted_n;
  V excess;
};

template <class Grade, class V>
KILN_INLINE Exponential<V> split_exponential(V x) {
  const V shifted = x * real<V>(1.4426950408889634) + kShifter<V>;
  const V n = shifted - kShifter<V>;
  const V r = x - n * ConstantsOf<V>::kLn2High - n * ConstantsOf<V>::kLn2Low;
  return {shifted, r * r * series(r, Constants<Grade>::kExp) + r};
}

KILN_INLINE Doubles exponential(Doubles x) {
  using C = Constants<double>;
  const auto [shifted, excess] =
      split_exponential<double>(clamp(x, real<Doubles>(C::kLeastExponent), real<Doubles>(C::kMostExponent)));
  // Two factors, since 2^n alone may be out of range when the result is not.
  const Doubles half = (shifted - kShifter<Doubles>)*0.5 + kShifter<Doubles>;
  return (excess + 1) * two_to_whole(half) * two_to_whole(shifted - (half - kShifter<Doubles>));
}

/// (e^x - 1) * factor, for a power of two, with no overflow before the result's own. Not for subnormal results.
template <class V>
KILN_INLINE V scaled_exponential_minus_one(V x, NumberOf<V> factor) {
  const auto [shifted, excess] =
      split_exponential<NumberOf<V>>(clamp(x, real<V>(-40), real<V>(ConstantsOf<V>::kMostExponent)));
  const V quarter = two_to_whole(shifted, -2);
  return (quarter * excess + (quarter - 0.25F)) * (4 * factor);
}

/// `y`, or `x` itself where that is so small that an odd function of slope one must round to it.
template <class V>
KILN_INLINE V unless_tiny(V x, V y) {
  return magnitude(x) < 0x1p-60F ? x : y;
}

template <class V>
KILN_INLINE V exponential_minus_one(V x) {
  return unless_tiny(x, scaled_exponential_minus_one(x, 1));
}

/// With h = (e^|x| - 1) / 2 and q = h / (h + 1/2), sinh |x| = h + q / 2 and cosh x = 1 + h q.
template <bool kCosine, class V>
KILN_INLINE V hyperbolic(V x) {
  const V half = scaled_exponential_minus_one(magnitude(x), 0.5F);
  const V finite = at_most(half, real<V>(0x1p60));
  const V ratio = finite / (finite + 0.5F);
  return kCosine ? half * ratio + 1 : unless_tiny(x, with_sign_of(x, ratio * 0.5F + half));
}

KILN_INLINE Doubles hyperbolic_tangent(Doubles x) {
  const Doubles excess = scaled_exponential_minus_one(at_most(magnitude(x) * 2, real<Doubles>(40)), 1);
  return unless_tiny(x, with_sign_of(x, excess / (excess + 2)));
}

KILN_INLINE Doubles sigmoid(Doubles x) { return 1 / (1 + exponential(-x)); }

KILN_INLINE Doubles error_function(Doubles x) {
  const Doubles size = at_most(magnitude(x), real<Doubles>(6));
  const Doubles tail = series((size - 3) / (size + 3), Constants<double>::kErfc) * exponential(-size * size);
  return with_sign_of(x, size < 1 ? size * series(size * size, Constants<double>::kErf) : 1 - tail);
}

/// ln x = exponent ln 2 + rest
template <class V>
struct Logarithm {
  V exponent;
  V rest;
};

/// For a positive normal number. Its significand is taken between the square roots of one half and of two.
template <class Grade, class V>
KILN_INLINE Logarithm<V> split_normal_logarithm(V x) {
  constexpr int kShift = ConstantsOf<V>::kFractionBits;
  const auto least = bit_cast<Bits<V>>(real<V>(0.7071067811865476));
  const Bits<V> moved = bit_cast<Bits<V>>(x) + (bit_cast<Bits<V>>(real<V>(1)) - least);
  const V field = bit_cast<V>(moved >> kShift | bit_cast<Bits<V>>(real<V>(kWhole<V>)));
  const V f = bit_cast<V>((moved & ((NumberOf<Bits<V>>{1} << kShift) - 1)) + least) - 1;
  const V s = f / (f + 2);
  return {field - (kWhole<V> + ConstantsOf<V>::kBias), f - s * (f - s * s * series(s * s, Constants<Grade>::kLog))};
}

/// The logarithm of zero, infinity, NaN or a negative number.
template <class V>
KILN_INLINE V special_logarithm(V x) {
  return x == 0 ? real<V>(-kInfinity) : (x < 0 ? real<V>(__builtin_nan("")) : x);
}

template <class V>
KILN_INLINE Logarithm<V> split_logarithm(V x) {
  const Mask<V> is_small = x < ConstantsOf<V>::kLeastNormal;
  const Mask<V> is_finite = x < kInfinity;
  if (__builtin_expect(!any(is_small | ~is_finite), 1)) return split_normal_logarithm<NumberOf<V>>(x);
  const auto [exponent, rest] = split_normal_logarithm<NumberOf<V>>(is_small ? x * kWhole<V> : x);
  return {is_small ? exponent - ConstantsOf<V>::kFractionBits : exponent,
          ((x > 0) & is_finite) ? rest : special_logarithm(x)};
}

template <class V>
KILN_INLINE V logarithm(V x) {
  const auto [exponent, rest] = split_logarithm(x);
  return exponent * ConstantsOf<V>::kLn2High + (exponent * ConstantsOf<V>::kLn2Low + rest);
}

template <class V>
KILN_INLINE V binary_logarithm(V x) {
  const auto [exponent, rest] = split_logarithm(x);
  return rest * real<V>(1.4426950408889634) + exponent;
}

template <class V>
KILN_INLINE V decimal_logarithm(V x) {
  const auto [exponent, rest] = split_logarithm(x);
  return exponent * ConstantsOf<V>::kLog2High +
         (exponent * ConstantsOf<V>::kLog2Low + rest * real<V>(0.4342944819032518));
}

/// Adds what the rounding of 1 + x loses.
template <class V>
KILN_INLINE V logarithm_of_one_plus(V x) {
  const V sum = x + 1;
  const V lost = (x - (sum - 1)) / sum;
  return unless_tiny(x, logarithm(sum) + (magnitude(lost) < 1 ? lost : V{}));
}

/// ln(1 + near), or ln(2 size) where the square of `size` could overflow.
template <class V>
KILN_INLINE V area_function(V size, V near) {
  const Mask<V> is_far = size > 0x1p60F;
  return logarithm_of_one_plus(is_far ? size : near) + (is_far ? real<V>(0.6931471805599453) : V{});
}

template <class V>
KILN_INLINE V area_sine(V x) {
  const V size = magnitude(x);
  return with_sign_of(x, area_function(size, x * x / (square_root(x * x + 1) + 1) + size));
}

template <class V>
KILN_INLINE V area_cosine(V x) {
  const V excess = x < 1 ? real<V>(__builtin_nan("")) : x - 1;
  return area_function(x, square_root(excess * (excess + 2)) + excess);
}

template <class V>
KILN_INLINE V area_tangent(V x) {
  const V size = magnitude(x);
  return with_sign_of(x, logarithm_of_one_plus((size + size) / (1 - size)) * 0.5F);
}

/// For a positive base that came from float32. The logarithm needs the extra bits, since the exponent scales its error.
KILN_INLINE Doubles positive_power(Doubles base, Doubles exponent) {
  const auto [whole, rest] = split_normal_logarithm<float>(base);
  const Doubles product = (whole * 0.6931471805599453 + rest) * exponent;
  const auto [shifted, excess] = split_exponential<float>(clamp(product, real<Doubles>(-110), real<Doubles>(90)));
  return (excess + 1) * two_to_whole(shifted);
}

KILN_INLINE Vec power(Vec base, Vec exponent) {
  const Vec size = magnitude(base);
  const Widened a = widen(size);
  const Widened b = widen(exponent);
  Vec result = narrow(positive_power(a.low, b.low), positive_power(a.high, b.high));
  if (!any(~((base > 0) & (base < kInfinity) & (magnitude(exponent) < kInfinity)))) return result;
  const Ints is_regular = (size > 0) & (size < kInfinity);
  // Zero, infinity or NaN.
  const Vec limit = exponent > 0 ? size : (exponent < 0 ? 1 / size : exponent);
  result = is_regular ? result : limit;
  const Ints is_whole = nearest_whole(exponent) == exponent;
  const Ints is_odd = is_whole & (nearest_whole(exponent * 0.5F) * 2 != exponent);
  result = ((exponent == 0) | ((size == 1) & is_whole) | (base == 1)) ? splat(1) : result;
  result = ((base < 0) & is_regular & ~is_whole) ? splat(__builtin_nanf("")) : result;
  return is_odd ? with_sign_of(base, result) : result;
}

/// No wider type could hold the logarithm.
KILN_INLINE Doubles power(Doubles base, Doubles exponent) {
  return with_exact_lanes(base, ~Mask<Doubles>{}, [&](int i) { return __builtin_pow(base[i], exponent[i]); });
}

// Circular functions.

/// size = quarter turns * pi / 2 + rest
template <class V>
struct Angle {
  V shifted_quarters;
  V rest;
};

/// Up to here, the count of quarter turns is exact in a product with each of the first two parts of pi / 2.
constexpr float kMostAngle = 0x1p20F;

KILN_INLINE Angle<Doubles> split_angle(Doubles size) {
  const Doubles shifted = size * (2 / kPi) + kShifter<Doubles>;
  const Doubles n = shifted - kShifter<Doubles>;
  return {shifted, size - n * 0x1.921fb544p0 - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2e037073p-69};
}

KILN_INLINE Angle<Vec> split_angle(Vec size) {
  const Widened wide = widen(size);
  const Angle<Doubles> low = split_angle(wide.low);
  const Angle<Doubles> high = split_angle(wide.high);
  constexpr double kChange = kShifter<Doubles> - kShifter<Vec>;
  return {narrow(low.shifted_quarters - kChange, high.shifted_quarters - kChange), narrow(low.rest, high.rest)};
}

enum class Circular : uint8_t { Sine, Cosine, Tangent };

template <Circular kKind, class V>
KILN_INLINE V circular(V x) {
  const auto [shifted, r] = split_angle(magnitude(x));
  const V z = r * r;
  const V sine = r * z * series(z, ConstantsOf<V>::kSin) + r;
  const V cosine = z * (z * series(z, ConstantsOf<V>::kCos) - 0.5F) + 1;
  const Bits<V> quarters = bit_cast<Bits<V>>(shifted) + (kKind == Circular::Cosine ? 1 : 0);
  const Mask<V> is_odd = (quarters & 1) != 0;
  V result = is_odd ? cosine : sine;
  if constexpr (kKind == Circular::Tangent) result /= is_odd ? -sine : cosine;
  if constexpr (kKind != Circular::Tangent) result = negated_if_odd(result, quarters >> 1);
  if constexpr (kKind != Circular::Cosine) result *= with_sign_of(x, real<V>(1));
  return with_exact_lanes(result, magnitude(x) > kMostAngle, [&](int i) {
    if (kKind == Circular::Tangent) return __builtin_tan(x[i]);
    return kKind == Circular::Sine ? __builtin_sin(x[i]) : __builtin_cos(x[i]);
  });
}

template <class V>
KILN_INLINE V arc_tangent(V y, V x) {
  const V rise = magnitude(y);
  const V run = magnitude(x);
  const Mask<V> is_steep = rise > run;
  // Two zeros or two infinities have no quotient.
  const V t = rise == run ? (run == 0 ? V{} : real<V>(1)) : (is_steep ? run : rise) / (is_steep ? rise : run);
  V angle = t * (t * t) * series(t * t, ConstantsOf<V>::kAtan) + t;
  angle = is_steep ? real<V>(kPi / 2) - angle : angle;
  return with_sign_of(y, has_sign_bit(x) ? real<V>(kPi) - angle : angle);
}

/// The other leg of a right triangle whose hypotenuse is one.
template <class V>
KILN_INLINE V other_leg(V x) {
  return square_root((1 - x) * (1 + x));
}

}  // namespace kiln::kernels::KILN_ISA
