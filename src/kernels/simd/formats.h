#pragma once

#include "kernels/simd/vector.h"

// Between floats and the narrow numbers that share a word. All of it follows from a format's row in the table.
namespace kiln::kernels::KILN_ISA {

/// Calls `body.operator()<format>()`, for a format that holds weights.
template <int kIndex = 0, class Body>
KILN_INLINE void with_weight_format(Format format, Body body) {
  if constexpr (kIndex < kFormatCount) {
    if constexpr (kFormats[kIndex].holds_weights) {
      if (format == static_cast<Format>(kIndex)) return body.template operator()<static_cast<Format>(kIndex)>();
    }
    with_weight_format<kIndex + 1>(format, body);
  }
}

using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

// The lanes' low bits side by side.
template <class Narrow>
KILN_INLINE auto narrowed(Unsigned numbers) {
  using Result [[gnu::vector_size(kLanes * sizeof(Narrow))]] = Narrow;
#if defined(KILN_AVX512)
  const auto lanes = __builtin_bit_cast(__m512i, numbers);
  if constexpr (sizeof(Narrow) == 1) return __builtin_bit_cast(Result, _mm512_maskz_cvtepi32_epi8(0xffff, lanes));
  if constexpr (sizeof(Narrow) == 2) return __builtin_bit_cast(Result, _mm512_maskz_cvtepi32_epi16(0xffff, lanes));
#elif defined(KILN_AVX2)
  const __m256i picks = sizeof(Narrow) == 1 ? _mm256_set1_epi32(0x0c080400) : _mm256_set1_epi64x(0x0d0c090805040100);
  const __m256i picked = _mm256_shuffle_epi8(__builtin_bit_cast(__m256i, numbers), picks);
  const __m128i joined = _mm_blend_epi32(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1),
                                         sizeof(Narrow) == 1 ? 0b0010 : 0b1100);
  Result result;
  __builtin_memcpy(&result, &joined, sizeof result);
  return result;
#else
  return __builtin_convertvector(numbers, Result);
#endif
}

KILN_INLINE Vec from_float16(Halves halves) {
#if defined(KILN_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, __builtin_bit_cast(__m256i, halves));
#elif defined(KILN_AVX2)
  return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, halves));
#elif defined(KILN_NEON)
  return vcvt_f32_f16(__builtin_bit_cast(float16x4_t, halves));
#else
  const Ints bits = __builtin_convertvector(halves, Ints);
  const Ints rest = bits & 0x7fff;
  const Vec normal = from_bits((rest << 13) + (rest >= 0x7c00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23)));
  const Vec size = rest < 0x400 ? __builtin_convertvector(rest, Vec) * 0x1p-24F : normal;
  return (bits & 0x8000) != 0 ? -size : size;
#endif
}

KILN_INLINE Halves to_float16(Vec x) {
#if defined(KILN_AVX512)
  return __builtin_bit_cast(Halves, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(KILN_AVX2)
  return __builtin_bit_cast(Halves, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(KILN_NEON)
  return __builtin_bit_cast(Halves, vcvt_f16_f32(x));
#else
  const Vec size = magnitude(x);
  const auto bits = __builtin_bit_cast(Unsigned, size);
  const Unsigned normal = (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Unsigned subnormal = __builtin_bit_cast(Unsigned, size + 0.5F) & 0x7ff;  // the last place of 0.5 is 2^-24
  const Unsigned special = bits > 0x7f800000 ? Unsigned{} + 0x7e00 : Unsigned{} + 0x7c00;
  const Unsigned rest = size < 65520.0F ? (size < 0x1p-14F ? subnormal : normal) : special;
  return narrowed<uint16_t>(rest | (__builtin_bit_cast(Unsigned, x) >> 16 & 0x8000));
#endif
}

/// Number `index` of each word, for an integer format.
template <Format kFormat>
KILN_INLINE Ints integer_of(Vec words, int index) {
  constexpr FormatInfo kInfo = info(kFormat);
  const Unsigned highest = __builtin_bit_cast(Unsigned, words) << (32 - kInfo.bits * (index + 1));
  if (kInfo.min < 0) return __builtin_bit_cast(Ints, highest) >> (32 - kInfo.bits);
  return __builtin_bit_cast(Ints, highest >> (32 - kInfo.bits));
}

/// The same as a float, for any format.
template <Format kFormat>
KILN_INLINE Vec number_of(Vec words, int index) {
  constexpr FormatInfo kInfo = info(kFormat);
  if constexpr (kInfo.is_integer()) {
    return __builtin_convertvector(integer_of<kFormat>(words, index), Vec);
  } else if constexpr (kInfo.exponent_bits < 8) {
    return from_float16(narrowed<uint16_t>(__builtin_bit_cast(Unsigned, words) >> (16 * index)));
  } else {
    const Unsigned highest = __builtin_bit_cast(Unsigned, words) << (32 - kInfo.bits * (index + 1));
    return __builtin_bit_cast(Vec, index == 0 ? highest : highest & ~0U << (32 - kInfo.bits));
  }
}

/// A vector of consecutive numbers of whole bytes, from position `first` on.
template <Format kFormat>
KILN_INLINE Vec load_numbers(const void* from, int64_t first) {
  constexpr FormatInfo kInfo = info(kFormat);
  const char* bytes = static_cast<const char*>(from) + first * (kInfo.bits / 8);
  const auto widened = [&]<class Narrow>(Narrow) __attribute__((always_inline)) {
#if defined(KILN_AVX512)
    if constexpr (sizeof(Narrow) == 1)
      return __builtin_bit_cast(Ints, _mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_epi8(bytes)));
    if constexpr (sizeof(Narrow) == 2)
      return __builtin_bit_cast(Ints, _mm512_maskz_cvtepi16_epi32(0xffff, _mm256_loadu_epi16(bytes)));
#elif defined(KILN_AVX2)
    const auto* lanes = reinterpret_cast<const __m128i*>(bytes);
    if constexpr (sizeof(Narrow) == 1) return __builtin_bit_cast(Ints, _mm256_cvtepi8_epi32(_mm_loadl_epi64(lanes)));
    if constexpr (sizeof(Narrow) == 2) return __builtin_bit_cast(Ints, _mm256_cvtepi16_epi32(_mm_loadu_si128(lanes)));
#else
    using Numbers [[gnu::vector_size(kLanes * sizeof(Narrow))]] = Narrow;
    Numbers numbers;
    __builtin_memcpy(&numbers, bytes, sizeof numbers);
    return __builtin_convertvector(numbers, Ints);
#endif
  };
  if constexpr (kInfo.bits == 32) {
    return load(reinterpret_cast<const float*>(bytes));
  } else if constexpr (kInfo.exponent_bits < 8) {
    Halves halves;
    __builtin_memcpy(&halves, bytes, sizeof halves);
    return from_float16(halves);
  } else {
    const Ints numbers = kInfo.bits == 8 ? widened(int8_t{}) : widened(int16_t{});
    if (kInfo.min < 0) return __builtin_convertvector(numbers, Vec);
    return number_of<kFormat>(from_bits(numbers), 0);
  }
}

/// The same for a part of a vector.
template <Format kFormat>
KILN_INLINE Vec load_numbers(const void* from, int64_t first, Part part) {
  constexpr int64_t kBytes = info(kFormat).bits / 8;
  if constexpr (kBytes == kFloatBytes) return part.load(static_cast<const float*>(from) + first);
  if (part.count() == kLanes) return load_numbers<kFormat>(from, first);
  char some[kLanes * kBytes] = {};
  __builtin_memcpy(some, static_cast<const char*>(from) + first * kBytes, part.count() * kBytes);
  return load_numbers<kFormat>(some, 0);
}

/// The scales or zero points of one group, for the vector of columns at `column`.
KILN_INLINE Vec load_parameters(const PackedPanel& panel, const void* rows, int64_t group, int64_t column) {
  const int64_t first = group * panel.width + column;
  return panel.scale_format == Format::Float32 ? load_numbers<Format::Float32>(rows, first)
                                               : load_numbers<Format::BFloat16>(rows, first);
}

// NOLINTNEXTLINE(misc-redundant-expression): only a NaN differs from itself
KILN_INLINE Ints is_nan(Vec x) { return x != x; }

// Each gives a lane's low bits. Halves go to even.
KILN_INLINE Unsigned round_to_bfloat16(Vec x) {
  const auto bits = __builtin_bit_cast(Unsigned, x);
  return is_nan(x) ? Unsigned{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
KILN_INLINE Unsigned round_to_integer(Vec x) { return __builtin_bit_cast(Unsigned, x + kRounder); }

// The packers of the kernels that take bytes, 16-bit integers and bfloat16.
bool quantize_to_bytes(const InputRows& request);
bool quantize_to_pairs(const InputRows& request);
bool round_to_pairs(const InputRows& request);
bool round_weights_to_pairs(Rows<const float> from, int64_t rows, int64_t width, void* to);
void widen_to_bfloat16(const PackedPanel& panel, Range rows, void* to);

KILN_INLINE float* row_of_words(const Rows<void>& rows, int64_t row) {
  return row_at(Rows<float>{static_cast<float*>(rows.first), rows.stride, rows.offsets}, row);
}

/// Calls `body(word, row, column, finish)` for each vector of words in some rows of a panel, counted from the first.
/// `finish` applies its group's zero point and scale to one of its numbers.
template <Format kFormat, class Body>
KILN_INLINE void each_packed_word(const PackedPanel& panel, Range rows, Body body) {
  constexpr int kCount = info(kFormat).per_word();
  constexpr int64_t kUngroupedRows = 16;  // so that the columns' turns read memory nearly in order
  const auto* words = static_cast<const float*>(panel.words);
  for (int64_t row = rows.begin, end = 0; row < rows.end; row = end) {
    const int64_t group = panel.group_size > 0 ? row * kCount / panel.group_size : 0;
    end = smaller(panel.group_size > 0 ? (group + 1) * panel.group_size / kCount : row + kUngroupedRows, rows.end);
    for (int64_t column = 0; column < panel.width; column += kLanes) {
      const auto each = [&](auto finish) __attribute__((always_inline)) {
        for (int64_t i = row; i < end; ++i)
          body(load(words + i * panel.width + column), i - rows.begin, column, finish);
      };
      if (panel.group_size == 0) {
        each([](Vec x) { return x; });
        continue;
      }
      const Vec scale = load_parameters(panel, panel.scales, group, column);
      const Vec zero = panel.zero_points != nullptr ? load_parameters(panel, panel.zero_points, group, column) : Vec{};
      each([&](Vec x) { return (x - zero) * scale; });
    }
  }
}

}  // namespace kiln::kernels::KILN_ISA
