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

/// e^x = 2^n e^r, where n is the whole number nearest x / ln 2.
struct SplitExponential {
  // Adding it leaves n + 127, the exponent field of 2^n, in the low bits.
  static constexpr float kRounder = 0x1.8p23F + 127;

  KILN_INLINE explicit SplitExponential(Vec x) : rounded(x * 1.44269504F + kRounder), n(rounded - kRounder) {
    const Vec r = x - n * 0.693359375F + n * 2.12194440e-4F;  // ln 2 in two parts, the first exact in a product
    power = polynomial(r, 8.29031473e-3F, 4.18979300e-2F, 1.66676362e-1F, 4.99991495e-1F, 9.99999707e-1F, 1.0F);
  }

  Vec rounded;
  Vec n;
  Vec power;
};

/// 2^(field - 127), from the field's low bits.
KILN_INLINE Vec power_of_two(Ints field) {
  using Unsigned = uint32_t __attribute__((vector_size(kLanes * 4)));
  return __builtin_bit_cast(Vec, __builtin_bit_cast(Unsigned, field) << 23);
}

/// Within 3e-7.
KILN_INLINE Vec exponential(Vec x) {
  const SplitExponential split(clamp(x, splat(-104.0F), splat(89.0F)));
#if defined(KILN_AVX512)
  return _mm512_maskz_scalef_ps(0xffff, split.power, split.n);
#else
  // Two factors, since 2^n alone may be out of range when the result is not.
  const Ints whole = (bits_of(split.rounded) & 0x7fffff) - 0x400000 - 127;
  return split.power * power_of_two((whole >> 1) + 127) * power_of_two(whole - (whole >> 1) + 127);
#endif
}

/// The same but for the last factor of two at each end of the range, where it gives 0 or infinity. That is lost in
/// any sum with a number near one.
KILN_INLINE Vec exponential_term(Vec x) {
  const SplitExponential split(clamp(x, splat(-88.0F), splat(88.7F)));
  return split.power * power_of_two(bits_of(split.rounded));
}

/// The same for x <= 0. Results below 1e-26 are zero, since subnormal products with them would be very slow.
KILN_INLINE Vec decay(Vec x) {
  const SplitExponential split(x);
  return x < -60.0F ? Vec{} : split.power * power_of_two(bits_of(split.rounded));
}

KILN_INLINE Vec sigmoid(Vec x) { return 1.0F / (1.0F + exponential_term(-x)); }

KILN_INLINE Vec silu(Vec x) { return x / (1.0F + exponential_term(-x)); }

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

/// The standard normal distribution function.
KILN_INLINE Vec normal_probability(Vec x) {
  const Vec tail = 0.5F * complementary_error(magnitude(x * 0.707106781F));
  return x < 0.0F ? tail : 1.0F - tail;
}

KILN_INLINE Vec gelu(Vec x) { return x * normal_probability(x); }
KILN_INLINE Vec gelu_slope(Vec x) {
  const Vec half = x * 0.707106781F;  // so that this exponential is the one that the probability needs too
  return normal_probability(x) + x * 0.398942280F * exponential_term(-magnitude(half) * magnitude(half));
}
KILN_INLINE Vec silu_slope(Vec x) {
  const Vec gate = sigmoid(x);
  return gate * (1.0F + x * (1.0F - gate));
}
// (1 + tanh(u)) / 2 is the sigmoid of 2u.
KILN_INLINE Vec gelu_tanh(Vec x) { return x / (1.0F + exponential_term(x * (x * x * -0.0713548163F - 1.59576912F))); }
KILN_INLINE Vec hardswish(Vec x) { return x * clamp(x + 3.0F, splat(0), splat(6)) * (1.0F / 6); }

/// Whether the activation is too long to inline beside a register tile, and so runs on what was just stored.
KILN_INLINE bool runs_after_store(Activation activation) { return activation > Activation::Clamp; }

void activate(Activation activation, float* values, int64_t count);

/// An epilogue's scale, bias, addend and clamp, for the vector at `column` that goes `offset` floats into the result.
KILN_INLINE Vec finish(Vec sum, const Epilogue& epilogue, int64_t column, int64_t offset, Part part) {
  sum *= epilogue.scale;
  if (epilogue.bias != nullptr) sum += part.load(epilogue.bias + column);
  if (epilogue.addend != nullptr) sum += part.load(epilogue.addend + offset);
  return epilogue.activation == Activation::Clamp ? clamp(sum, splat(epilogue.min), splat(epilogue.max)) : sum;
}

}  // namespace kiln::kernels::KILN_ISA
