#pragma once

#include <type_traits>

#include "kernels/simd/vector.h"

// Vectors of float64 and int64, as wide in bytes as `Vec`, for code that is written once for every type of number.
namespace kiln::kernels::KILN_ISA {

template <class Number>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(Vec))]] = Number;
};
template <class Number>
using Vector = typename VectorOf<Number>::Type;
using Doubles = Vector<double>;

template <class V>
using NumberOf = std::remove_cvref_t<decltype(V{}[0])>;
/// What a comparison gives: signed integers of the numbers' width.
template <class V>
using Mask = Vector<std::conditional_t<sizeof(NumberOf<V>) == 4, int32_t, int64_t>>;
template <class V>
using Bits = Vector<std::conditional_t<sizeof(NumberOf<V>) == 4, uint32_t, uint64_t>>;

template <class Number>
constexpr int64_t kLanesOf = sizeof(Vec) / sizeof(Number);
template <class Number>
constexpr Number kHighest = static_cast<Number>(__builtin_inf());
template <>
inline constexpr int64_t kHighest<int64_t> = INT64_MAX;
template <class Number>
constexpr Number kLowest = -kHighest<Number>;
template <>
inline constexpr int64_t kLowest<int64_t> = INT64_MIN;

template <class To, class From>
KILN_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
KILN_INLINE V filled(NumberOf<V> number) {
  return number - V{};
}

/// The first `count` numbers, or a whole vector of them, and then zeros.
template <class Number>
KILN_INLINE Vector<Number> load_numbers(const Number* from, int64_t count = kLanesOf<Number>) {
  return bit_cast<Vector<Number>>(Part(count * (sizeof(Number) / 4)).load(reinterpret_cast<const float*>(from)));
}

template <class Number>
KILN_INLINE void store_numbers(Number* to, Vector<Number> v, int64_t count = kLanesOf<Number>) {
  Part(count * (sizeof(Number) / 4)).store(reinterpret_cast<float*>(to), bit_cast<Vec>(v));
}

template <class M>
KILN_INLINE bool any(M mask) {
#if defined(KILN_AVX512)
  return _mm512_test_epi32_mask(bit_cast<__m512i>(mask), bit_cast<__m512i>(mask)) != 0;
#elif defined(KILN_AVX2)
  return _mm256_movemask_ps(bit_cast<Vec>(mask)) != 0;
#else
  uint64_t found = 0;
  for (int i = 0; i < kLanes / 2; ++i) found |= bit_cast<Vector<uint64_t>>(mask)[i];
  return found != 0;
#endif
}

// As those for floats.
KILN_INLINE Doubles at_least(Doubles x, Doubles bound) { return x < bound ? bound : x; }
KILN_INLINE Doubles at_most(Doubles x, Doubles bound) { return x > bound ? bound : x; }
// NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself
KILN_INLINE Doubles maximum(Doubles a, Doubles b) { return b != b ? b : at_least(a, b); }
KILN_INLINE Doubles minimum(Doubles a, Doubles b) { return b != b ? b : at_most(a, b); }
// NOLINTEND(misc-redundant-expression)
KILN_INLINE Vector<int64_t> maximum(Vector<int64_t> a, Vector<int64_t> b) { return a < b ? b : a; }
KILN_INLINE Vector<int64_t> minimum(Vector<int64_t> a, Vector<int64_t> b) { return a > b ? b : a; }
KILN_INLINE Doubles clamp(Doubles x, Doubles min, Doubles max) { return at_most(at_least(x, min), max); }
KILN_INLINE Doubles magnitude(Doubles x) { return bit_cast<Doubles>(bit_cast<Mask<Doubles>>(x) & INT64_MAX); }
KILN_INLINE Doubles with_sign_of(Doubles x, Doubles size) {
  return bit_cast<Doubles>((bit_cast<Mask<Doubles>>(x) & INT64_MIN) | bit_cast<Mask<Doubles>>(size));
}

KILN_INLINE Doubles square_root(Doubles x) {
#if defined(KILN_AVX512)
  return _mm512_maskz_sqrt_pd(0xff, x);
#elif defined(KILN_AVX2)
  return _mm256_sqrt_pd(x);
#elif defined(KILN_NEON)
  return vsqrtq_f64(x);
#else
  for (int i = 0; i < kLanesOf<double>; ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
#endif
}

struct Widened {
  Doubles low;
  Doubles high;
};

#if defined(KILN_AVX2)
KILN_INLINE Widened widen(Vec x) {
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(x)), _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))};
}
KILN_INLINE Vec narrow(Doubles low, Doubles high) {
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}
#else
using DoubleWidth = double __attribute__((vector_size(2 * sizeof(Vec))));
KILN_INLINE Widened widen(Vec x) { return bit_cast<Widened>(__builtin_convertvector(x, DoubleWidth)); }
KILN_INLINE Vec narrow(Doubles low, Doubles high) {
  return __builtin_convertvector(bit_cast<DoubleWidth>(Widened{low, high}), Vec);
}
#endif

}  // namespace kiln::kernels::KILN_ISA
