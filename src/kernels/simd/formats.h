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
  } else {
    const Ints numbers = kInfo.bits == 8 ? widened(int8_t{}) : widened(int16_t{});
    if (kInfo.min < 0) return __builtin_convertvector(numbers, Vec);
    return number_of<kFormat>(from_bits(numbers), 0);
  }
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
KILN_INLINE Unsigned round_to_integer(Vec x) { return __builtin_bit_cast(Unsigned, x + 0x1.8p23F); }

// The lanes' low bits side by side.
template <class Narrow>
KILN_INLINE auto narrowed(Unsigned numbers) {
  using Result [[gnu::vector_size(kLanes * sizeof(Narrow))]] = Narrow;
#if defined(KILN_AVX512)
  const auto lanes = __builtin_bit_cast(__m512i, numbers);
  if constexpr (sizeof(Narrow) == 1) return __builtin_bit_cast(Result, _mm512_maskz_cvtepi32_epi8(0xffff, lanes));
  if constexpr (sizeof(Narrow) == 2) return __builtin_bit_cast(Result, _mm512_maskz_cvtepi32_epi16(0xffff, lanes));
#else
  return __builtin_convertvector(numbers, Result);
#endif
}

template <class Narrow, class Convert>
KILN_INLINE void encode_each(const InputRows& block, Convert convert) {
  constexpr int64_t kPerWord = 4 / sizeof(Narrow);
  for (int64_t row = 0; row < block.rows; ++row) {
    const float* from = row_at(block.from, row);
    float* to = row_at(Rows<float>{static_cast<float*>(block.to.first), block.to.stride, block.to.offsets}, row);
    for_each_vector(block.columns, [&](int64_t i, Part part) {
      const auto numbers = narrowed<Narrow>(convert(part.load(from + i), i, part));
      const int64_t words_left = (block.columns - i + kPerWord - 1) / kPerWord;
      const int64_t room = words_left + (block.rows - 1 - row) * block.to.stride;
      if (i + kLanes <= block.columns || room >= kLanes / kPerWord) {
        __builtin_memcpy(to + i / kPerWord, &numbers, sizeof numbers);
      } else {
        const auto copy = numbers;
        __builtin_memcpy(to + i / kPerWord, &copy, words_left * sizeof(float));
      }
    });
  }
}

}  // namespace kiln::kernels::KILN_ISA
