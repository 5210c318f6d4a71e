#pragma once

#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {

/// Coefficients from the highest power down.
template <class... Coefficients>
KILN_INLINE Vec polynomial(Vec x, float highest, Coefficients... rest) {
  Vec sum = splat(highest);
  ((sum = sum * x + rest), ...);
  return sum;
}

constexpr float kLog2E = 1.44269504F;
// Adding it to a number leaves the nearest whole number plus 127, the exponent field of that power of two, in the low
// bits.
constexpr float kExponentRounder = kRounder + 127;

/// 2^(field - 127), from the field's low bits.
KILN_INLINE Vec power_of_two(Ints field) { return __builtin_bit_cast(Vec, __builtin_bit_cast(Unsigned, field) << 23); }

/// Within 3e-7: e^x = 2^n e^r, where n is the whole number nearest x / ln 2.
KILN_INLINE Vec exponential(Vec x) {
  x = clamp(x, splat(-104.0F), splat(89.0F));
  const Vec rounded = x * kLog2E + kExponentRounder;
  const Vec n = rounded - kExponentRounder;
  const Vec r = x - n * 0.693359375F + n * 2.12194440e-4F;  // ln 2 in two parts, the first exact in a product
  const Vec power = polynomial(r, 8.29031473e-3F, 4.18979300e-2F, 1.66676362e-1F, 4.99991495e-1F, 9.99999707e-1F, 1.0F);
#if defined(KILN_AVX512)
  return _mm512_maskz_scalef_ps(0xffff, power, n);
#else
  // Two factors, since 2^n alone may be out of range when the result is not.
  const Ints whole = (bits_of(rounded) & 0x7fffff) - 0x400000 - 127;
  return power * power_of_two((whole >> 1) + 127) * power_of_two(whole - (whole >> 1) + 127);
#endif
}

// 2^t, within 2e-7. `two_to` may give 0 or infinity for the last factor of two at each end of the range, which is lost
// in any sum with a number near one. `two_to_or_zero` takes t <= 0, and gives zero where `guard` is below `least`.
#if defined(KILN_AVX512)
KILN_INLINE Vec two_to_fraction(Vec t) {
  const Vec r = _mm512_maskz_reduce_ps(0xffff, t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return polynomial(r, 1.86714204e-3F, 9.01700496e-3F, 5.57999313e-2F, 2.40164445e-1F, 6.93151312e-1F, 1.0F);
}
KILN_INLINE Vec two_to(Vec t) { return _mm512_maskz_scalef_ps(0xffff, two_to_fraction(t), t); }
KILN_INLINE Vec two_to_or_zero(Vec t, Vec guard, float least) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(guard, splat(least), _CMP_NLT_UQ), two_to_fraction(t), t);
}
#else
KILN_INLINE Vec two_to_within_range(Vec t) {
  const Vec rounded = t + kExponentRounder;
  const Vec r = t - (rounded - kExponentRounder);
  return polynomial(r, 1.32647387e-3F, 9.67151667e-3F, 5.55073375e-2F, 2.40222420e-1F, 6.93146978e-1F, 1.0F) *
         power_of_two(bits_of(rounded));
}
KILN_INLINE Vec two_to(Vec t) { return two_to_within_range(clamp(t, splat(-127.0F), splat(128.0F))); }
KILN_INLINE Vec two_to_or_zero(Vec t, Vec guard, float least) { return guard < least ? Vec{} : two_to_within_range(t); }
#endif

KILN_INLINE Vec exponential_term(Vec x) { return two_to(x * kLog2E); }

/// 2^t for t <= 0. Results below 1e-26 are zero, since subnormal products with them would be very slow.
KILN_INLINE Vec decay(Vec t) { return two_to_or_zero(t, t, -86.0F); }

/// x / (1 + 2^t)
KILN_INLINE Vec gated(Vec x, Vec t) {
  const Vec divisor = 1.0F + two_to(t);
#if defined(KILN_AVX512)
  // On Intel a Newton step costs half a division. The minimum turns an infinite divisor's NaN into a number.
  const Vec guess = _mm512_maskz_rcp14_ps(0xffff, divisor);
  const Vec error = _mm512_maskz_min_ps(0xffff, 1.0F - divisor * guess, splat(1));
  return x * (guess * error + guess);
#else
  return x / divisor;
#endif
}

KILN_INLINE Vec sigmoid(Vec x) { return gated(splat(1), x * -kLog2E); }
KILN_INLINE Vec silu(Vec x) { return gated(x, x * -kLog2E); }
KILN_INLINE Vec silu_by_division(Vec x) { return x / (1.0F + two_to(x * -kLog2E)); }

KILN_INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec size = magnitude(x);
  const Vec series = x * polynomial(x * x, 62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F);
  return size < 0.3F ? series : with_sign_of(x, 1.0F - 2.0F / (exponential_term(size + size) + 1.0F));
}

/// For x >= 0, within 1.5e-7: formula 7.1.26 of Abramowitz and Stegun.
KILN_INLINE Vec complementary_error(Vec x) {
  const Vec t = 1.0F / (1.0F + 0.3275911F * x);
  return t * polynomial(t, 1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F) *
         exponential_term(-x * x);
}

KILN_INLINE Vec error_function(Vec x) {
  const Vec size = magnitude(x);
  const Vec series = 1.12837917F * x * polynomial(x * x, -1.0F / 1320, 1.0F / 216, -1.0F / 42, 0.1F, -1.0F / 3, 1.0F);
  return size < 0.5F ? series : with_sign_of(x, 1.0F - complementary_error(size));
}

/// The standard normal distribution function, within 3e-7. The logarithm of its tail is close to a polynomial.
KILN_INLINE Vec normal_probability(Vec x) {
  const Vec z = with_sign_of(splat(-1), x);
  const Vec exponent = polynomial(z, 2.38716447e-5F, 6.89406735e-4F, 7.82365461e-3F, 5.30278129e-2F, -4.59041458e-1F,
                                  1.15112185F, -1.0F);
  const Vec tail = two_to_or_zero(exponent, z, -10.0F);
  return x < 0.0F ? tail : 1.0F - tail;
}

KILN_INLINE Vec gelu(Vec x) { return x * normal_probability(x); }
KILN_INLINE Vec gelu_slope(Vec x) { return normal_probability(x) + x * 0.398942280F * decay(x * x * (-0.5F * kLog2E)); }
KILN_INLINE Vec silu_slope(Vec x) {
  const Vec gate = sigmoid(x);
  return gate * (1.0F + x * (1.0F - gate));
}
// (1 + tanh(u)) / 2 is the sigmoid of 2u.
KILN_INLINE Vec gelu_tanh(Vec x) { return gated(x, x * (x * x * (-0.0713548163F * kLog2E) - 1.59576912F * kLog2E)); }
KILN_INLINE Vec hardswish(Vec x) { return x * clamp(x + 3.0F, splat(0), splat(6)) * (1.0F / 6); }

/// Whether the activation is too long to inline beside a register tile, and so runs on what was just stored.
KILN_INLINE bool runs_after_store(Activation activation) { return activation > Activation::Clamp; }

void activate(Activation activation, Rows<float> values, int64_t rows, int64_t columns);

/// An epilogue's scales, bias, addend and clamp, for the vector of columns that starts at `column`.
class Finish {
 public:
  KILN_INLINE Finish(const Epilogue& epilogue, int64_t column, Part part)
      : factor_(epilogue.scale * (epilogue.scales != nullptr ? part.load(epilogue.scales + column) : splat(1))),
        bias_(epilogue.bias != nullptr ? part.load(epilogue.bias + column) : -Vec{}),
        epilogue_(epilogue),
        part_(part) {}

  /// Stores the first `count` sums, which is at least one, `stride` apart from `result + offset` on.
  template <int kCount>
  KILN_INLINE void store(Vec (&sums)[kCount], int64_t count, float* result, int64_t offset, int64_t stride) const {
    KILN_UNROLL
    for (Vec& sum : sums) sum = sum * factor_ + bias_;
    const auto add = [&](Vec& sum, int, const float* from) { sum += part_.load(from); };
    if (epilogue_.addend != nullptr) each_step(sums, epilogue_.addend + offset, stride, add, count);
    if (epilogue_.activation == Activation::Clamp) {
      KILN_UNROLL
      for (Vec& sum : sums) sum = clamp(sum, splat(epilogue_.min), splat(epilogue_.max));
    }
    each_step(sums, result + offset, stride, [&](Vec sum, int, float* to) { part_.store(to, sum); }, count);
  }

 private:
  Vec factor_;
  Vec bias_;
  const Epilogue& epilogue_;
  Part part_;
};

}  // namespace kiln::kernels::KILN_ISA
