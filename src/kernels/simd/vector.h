#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/runtime/microkernels.h"

// Code in this folder must not call inline functions from outside its namespace, `std::` ones included: the linker
// could pick this instruction set's copy for every caller. A test checks the objects' symbols.

#define KILN_INLINE [[gnu::always_inline]] inline
#define KILN_UNROLL _Pragma("GCC unroll 32")

#if defined(__AVX512F__) && KILN_LANES == 16
#define KILN_AVX512
#elif defined(__AVX2__) && KILN_LANES == 8
#define KILN_AVX2
#elif defined(__aarch64__) && defined(KILN_USE_NEON)
#define KILN_NEON
#endif

namespace kiln::kernels::KILN_ISA {

constexpr int kLanes = KILN_LANES;
using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Unsigned = uint32_t __attribute__((vector_size(kLanes * 4)));

#if defined(KILN_NEON)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#endif

constexpr float kInfinity = __builtin_inff();
/// Adding it to a small number leaves the nearest whole number in the low bits.
constexpr float kRounder = 0x1.8p23F;

KILN_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
KILN_INLINE Vec splat(float x) { return x - Vec{}; }

KILN_INLINE Vec load(const float* from) {
  Vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

KILN_INLINE void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }

/// Keeps the compiler from loading a value again for each product that it is in.
KILN_INLINE Vec in_register(Vec x) {
#if defined(KILN_AVX512) || defined(KILN_AVX2)
  asm("" : "+v"(x));
#endif
  return x;
}

/// Keeps one moving index or pointer in a register, where the compiler would work out all its values and keep them on
/// the stack.
template <class T>
KILN_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

KILN_INLINE Ints lane_numbers() {
  Ints numbers{};
  KILN_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

/// The leading lanes that `remaining` elements fill. Loads give zero in the others.
class Part {
 public:
  KILN_INLINE explicit Part(int64_t remaining) : count_(static_cast<int>(smaller(remaining, kLanes))) {}

  /// Whether a part costs no more than a whole vector, so that whole ones need no code of their own.
#if defined(KILN_AVX512)
  static constexpr bool kIsFree = true;
#else
  static constexpr bool kIsFree = false;
#endif

  KILN_INLINE int count() const { return count_; }

  /// `v` in these lanes and `others` in the rest.
  KILN_INLINE Vec keep(Vec v, float others) const { return lane_numbers() < count_ ? v : splat(others); }

#if defined(KILN_AVX512)
  KILN_INLINE Vec load(const float* from) const { return _mm512_maskz_loadu_ps(mask(), from); }
  KILN_INLINE void store(float* to, Vec v) const { _mm512_mask_storeu_ps(to, mask(), v); }

 private:
  KILN_INLINE __mmask16 mask() const { return static_cast<__mmask16>((1U << count_) - 1); }
#else
  KILN_INLINE Vec load(const float* from) const { return count_ == kLanes ? KILN_ISA::load(from) : load_some(from); }
  KILN_INLINE void store(float* to, Vec v) const { count_ == kLanes ? KILN_ISA::store(to, v) : store_some(to, v); }

 private:
#if defined(KILN_AVX2)
  KILN_INLINE __m256i mask() const { return __builtin_bit_cast(__m256i, lane_numbers() < count_); }
  KILN_INLINE Vec load_some(const float* from) const { return _mm256_maskload_ps(from, mask()); }
  KILN_INLINE void store_some(float* to, Vec v) const { _mm256_maskstore_ps(to, mask(), v); }
#elif defined(KILN_NEON)
  KILN_INLINE Vec load_some(const float* from) const {
    return Vec{count_ > 0 ? from[0] : 0, count_ > 1 ? from[1] : 0, count_ > 2 ? from[2] : 0, 0};
  }
  KILN_INLINE void store_some(float* to, Vec v) const {
    for (int i = 0; i < kLanes - 1; ++i) {
      if (i < count_) to[i] = v[i];
    }
  }
#else
  [[gnu::noinline]] Vec load_some(const float* from) const {
    Vec v{};
    __builtin_memcpy(&v, from, count_ * sizeof(float));
    return v;
  }
  [[gnu::noinline]] void store_some(float* to, Vec v) const { __builtin_memcpy(to, &v, count_ * sizeof(float)); }
#endif
#endif

  int count_;
};

/// Calls `body(index, part)` over `count` elements; the compiler sees that all but the last part are whole.
template <class Body>
KILN_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Part(kLanes));
  if (i < count) body(i, Part(count - i));
}

/// The same for a long body, which is compiled only once where parts are free.
template <class Body>
KILN_INLINE void for_each_part(int64_t count, Body body) {
  if constexpr (Part::kIsFree) {
    for (int64_t i = 0; i < count; i += kLanes) body(i, Part(count - i));
  } else {
    for_each_vector(count, body);
  }
}

/// Calls `body(values[i], i, at + i * stride)` for the first `count` values.
template <int kCount, class Place, class Body>
KILN_INLINE void each_step(Vec (&values)[kCount], Place at, int64_t stride, Body body, int64_t count = kCount) {
  KILN_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i > 0 && i >= count) return;
    if (i > 0) at = opaque(at + stride);
    body(values[i], i, at);
  }
}

// A NaN in `x` stays.
#if defined(KILN_AVX512)
KILN_INLINE Vec at_least(Vec x, Vec bound) { return _mm512_maskz_max_ps(0xffff, bound, x); }
KILN_INLINE Vec at_most(Vec x, Vec bound) { return _mm512_maskz_min_ps(0xffff, bound, x); }
#elif defined(KILN_AVX2)
KILN_INLINE Vec at_least(Vec x, Vec bound) { return _mm256_max_ps(bound, x); }
KILN_INLINE Vec at_most(Vec x, Vec bound) { return _mm256_min_ps(bound, x); }
#elif defined(KILN_NEON)
KILN_INLINE Vec at_least(Vec x, Vec bound) { return vmaxq_f32(x, bound); }
KILN_INLINE Vec at_most(Vec x, Vec bound) { return vminq_f32(x, bound); }
#else
KILN_INLINE Vec at_least(Vec x, Vec bound) { return x < bound ? bound : x; }
KILN_INLINE Vec at_most(Vec x, Vec bound) { return x > bound ? bound : x; }
#endif

// NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself
KILN_INLINE Vec maximum(Vec a, Vec b) { return b != b ? b : at_least(a, b); }
KILN_INLINE Vec minimum(Vec a, Vec b) { return b != b ? b : at_most(a, b); }
// NOLINTEND(misc-redundant-expression)

KILN_INLINE Vec clamp(Vec x, Vec min, Vec max) { return at_most(at_least(x, min), max); }
KILN_INLINE Ints bits_of(Vec v) { return __builtin_bit_cast(Ints, v); }
KILN_INLINE Vec from_bits(Ints bits) { return __builtin_bit_cast(Vec, bits); }
KILN_INLINE Ints wrapping_sum(Ints a, Ints b) {
  return __builtin_bit_cast(Ints, __builtin_bit_cast(Unsigned, a) + __builtin_bit_cast(Unsigned, b));
}
KILN_INLINE Vec magnitude(Vec x) { return from_bits(bits_of(x) & 0x7fffffff); }
KILN_INLINE Vec with_sign_of(Vec x, Vec size) { return from_bits((bits_of(x) & INT32_MIN) | bits_of(size)); }

/// The first halves of `a` and `b` shuffled together, and their second halves.
#if KILN_LANES == 16
KILN_INLINE Vec zip_low(Vec a, Vec b) {
  return __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}
KILN_INLINE Vec zip_high(Vec a, Vec b) {
  return __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
}
#elif KILN_LANES == 8
KILN_INLINE Vec zip_low(Vec a, Vec b) { return __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11); }
KILN_INLINE Vec zip_high(Vec a, Vec b) { return __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15); }
#else
KILN_INLINE Vec zip_low(Vec a, Vec b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); }
KILN_INLINE Vec zip_high(Vec a, Vec b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); }
#endif

/// Lane `i` gets lane `picks[i]`.
KILN_INLINE Vec pick_lanes(Vec v, Ints picks) {
#if defined(__clang__)
  return __builtin_shufflevector(v, picks);
#else
  return __builtin_shuffle(v, picks);
#endif
}

/// Lane `i` gets lane `i ^ turn`.
KILN_INLINE Vec exchange_lanes(Vec v, int turn) { return pick_lanes(v, lane_numbers() ^ turn); }

template <class Combine>
KILN_INLINE float fold_lanes(Vec v, Combine combine) {
  KILN_UNROLL
  for (int turn = kLanes / 2; turn > 0; turn /= 2) v = combine(v, exchange_lanes(v, turn));
  return v[0];
}

KILN_INLINE float sum_of_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return a + b; });
}

/// A float32 sum of this many terms is within about 1e-5 even when they are equal, and so all round the same way.
constexpr int64_t kMaxFloatTerms = 512;

/// Sums over `length` elements, to which `add(index, part, sums)` adds one vector each. Long ones carry into float64.
template <int kCount, class Add>
KILN_INLINE void sum_along(int64_t length, float (&totals)[kCount], Add add) {
  constexpr int64_t kBlock = kMaxFloatTerms * kLanes;
  double carried[kCount] = {};
  for (int64_t first = 0; first < length; first += kBlock) {
    Vec sums[kCount] = {};
    for_each_vector(smaller(kBlock, length - first),
                    [&](int64_t i, Part part) __attribute__((always_inline)) { add(first + i, part, sums); });
    KILN_UNROLL
    for (int i = 0; i < kCount; ++i) carried[i] += sum_of_lanes(sums[i]);
  }
  KILN_UNROLL
  for (int i = 0; i < kCount; ++i) totals[i] = static_cast<float>(carried[i]);
}

KILN_INLINE Vec square_root(Vec x) {
#if defined(KILN_AVX512)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(KILN_AVX2)
  return _mm256_sqrt_ps(x);
#elif defined(KILN_NEON)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

template <class T>
KILN_INLINE T* row_at(const Rows<T>& rows, int64_t row) {
  return rows.first + (rows.offsets != nullptr ? rows.offsets[row] : row * rows.stride);
}

}  // namespace kiln::kernels::KILN_ISA
