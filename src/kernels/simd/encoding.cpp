// Between floats and the narrow numbers that share a word.
#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {
namespace {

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
KILN_INLINE void encode_each(const RowEncoding& block, Convert convert) {
  constexpr int64_t kPerWord = 4 / sizeof(Narrow);
  for (int64_t row = 0; row < block.rows; ++row) {
    const float* from = row_at(block.from, row);
    float* to = row_at(block.to, row);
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

[[gnu::flatten]] bool encode_rows(const RowEncoding& request) {
  const RowEncoding block = request;
  if (block.element == Element::BFloat16) {
    encode_each<uint16_t>(block, [](Vec x, int64_t, Part) { return round_to_bfloat16(x); });
    return false;
  }
  const Vec least = splat(static_cast<float>(block.least));
  Ints nans{};
  const auto quantize = [&](Vec x, int64_t column, Part part) {
    const Vec bounded = clamp(x * part.load(block.factors + column), least, least + 255.0F);
    nans |= is_nan(bounded);
    return round_to_integer(bounded) + static_cast<uint32_t>(block.offset);
  };
  block.element == Element::Int16 ? encode_each<uint16_t>(block, quantize) : encode_each<uint8_t>(block, quantize);
  return sum_of_lanes(__builtin_convertvector(nans, Vec)) != 0;
}

void interleave_rows(const float* from, int64_t rows, int64_t columns, Element element, float* words) {
  const int count = per_word(element);
  const int bits = 32 / count;
  for (int64_t row = 0; row < rows; row += count, words += columns) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Unsigned word{};
      for (int i = 0; i < count && row + i < rows; ++i) {
        const Vec x = load(from + (row + i) * columns + column);
        word |= (element == Element::BFloat16 ? round_to_bfloat16(x) : round_to_integer(x) & ((1U << bits) - 1))
                << (i * bits);
      }
      store(words + column, __builtin_bit_cast(Vec, word));
    }
  }
}

template <Element kElement>
void separate_rows_of(const float* words, int64_t word_rows, int64_t columns, float* to) {
  constexpr int kCount = per_word(kElement);
  for (int64_t row = 0; row < word_rows; ++row, words += columns, to += kCount * columns) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const Vec word = load(words + column);
      KILN_UNROLL
      for (int i = 0; i < kCount; ++i) store(to + i * columns + column, element_of<kElement>(word, i));
    }
  }
}

void separate_rows(const float* words, int64_t word_rows, int64_t columns, Element element, float* to) {
  if (element == Element::BFloat16) return separate_rows_of<Element::BFloat16>(words, word_rows, columns, to);
  separate_rows_of<Element::Int8>(words, word_rows, columns, to);
}

}  // namespace

void add_encoding_kernels(Microkernels& table) {
  table.encode_rows = encode_rows;
  table.interleave_rows = interleave_rows;
  table.separate_rows = separate_rows;
}

}  // namespace kiln::kernels::KILN_ISA
