// Between floats and the narrow formats, a block at a time.
#include "kernels/simd/formats.h"
#include "kernels/simd/table.h"

namespace kiln::kernels::KILN_ISA {
namespace {

template <class Narrow, class Convert>
KILN_INLINE void encode_each(const InputRows& block, Convert convert) {
  constexpr int64_t kPerWord = 4 / sizeof(Narrow);
  for (int64_t row = 0; row < block.rows; ++row) {
    const float* from = row_at(block.from, row);
    float* to = row_of_words(block.to, row);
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

KILN_INLINE Vec bounded(const InputRows& block, Vec x, int64_t column, Part part) {
  const Vec least = splat(static_cast<float>(-block.zero_point));
  return clamp(x * part.load(block.factors + column), least, least + 255.0F);
}

template <class Narrow>
KILN_INLINE bool quantize_rows(const InputRows block) {
  Ints nans{};
  encode_each<Narrow>(block, [&](Vec x, int64_t column, Part part) {
    x = bounded(block, x, column, part);
    nans |= is_nan(x);
    return round_to_integer(x) + static_cast<uint32_t>(block.zero_point + block.offset);
  });
  return sum_of_lanes(__builtin_convertvector(nans, Vec)) != 0;
}

#if defined(KILN_AVX2)
// Four vectors at a time, whose packing does the clamping. A product that no integer holds leaves the rows to the
// general code. Returns whether it finished.
KILN_INLINE bool quantize_long_rows(const InputRows block) {
  constexpr int64_t kStep = 4 * int64_t{kLanes};
  const __m256i zero = _mm256_set1_epi16(static_cast<int16_t>(block.zero_point));
  Ints least{};
  for (int64_t row = 0; row < block.rows; ++row) {
    const float* from = row_at(block.from, row);
    float* to = row_of_words(block.to, row);
    for (int64_t next = 0; next < block.columns; next += kStep) {
      const int64_t i = smaller(next, block.columns - kStep);
      __m256i whole[4];
      KILN_UNROLL
      for (int64_t v = 0; v < 4; ++v) {
        whole[v] = _mm256_cvtps_epi32(load(from + i + v * kLanes) * load(block.factors + i + v * kLanes));
        const auto numbers = __builtin_bit_cast(Ints, whole[v]);
        least = numbers < least ? numbers : least;
      }
      const __m256i bytes = _mm256_packus_epi16(_mm256_adds_epi16(_mm256_packs_epi32(whole[0], whole[1]), zero),
                                                _mm256_adds_epi16(_mm256_packs_epi32(whole[2], whole[3]), zero));
      store(to + i / 4,
            __builtin_bit_cast(Vec, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))));
    }
  }
  return _mm256_movemask_ps(from_bits(least == INT32_MIN)) == 0;
}
#endif

[[gnu::flatten]] bool round_rows(const InputRows& request) {
  const InputRows block = request;
  for (int64_t row = 0; row < block.rows; ++row) {
    const float* from = row_at(block.from, row);
    float* to = row_of_words(block.to, row);
    for_each_vector(block.columns, [&](int64_t i, Part part) {
      part.store(to + i, bounded(block, part.load(from + i), i, part) + kRounder - kRounder);
    });
  }
  return false;
}

[[gnu::flatten]] bool quantize_planes(const InputRows& request) {
  const InputRows block = request;
  const Vec least = splat(static_cast<float>(-block.zero_point));
  Ints nans{};
  for_each_vector(block.rows, [&](int64_t i, Part part) {
    Unsigned words{};
    for (int64_t plane = 0; plane < block.columns; ++plane) {
      const Vec x = clamp(part.load(row_at(block.from, plane) + i) * block.factors[plane], least, least + 255.0F);
      nans |= is_nan(x);
      words |= ((round_to_integer(x) + static_cast<uint32_t>(block.zero_point + block.offset)) & 0xff) << (8 * plane);
    }
    part.store(static_cast<float*>(block.to.first) + i, __builtin_bit_cast(Vec, words));
  });
  return sum_of_lanes(__builtin_convertvector(nans, Vec)) != 0;
}

[[gnu::flatten]] void widen_block(const BlockWidening& request) {
  const BlockWidening block = request;
  with_weight_format(block.format, [&]<Format kFormat> {
    if constexpr (info(kFormat).bits >= 8) {
      for (int64_t row = 0; row < block.rows; ++row) {
        float* to = row_at(block.to, row);
        for_each_vector(block.columns, [&](int64_t i, Part part) {
          const Vec values = load_numbers<kFormat>(block.from.first, row * block.from.stride + i, part);
          block.pad ? store(to + i, values) : part.store(to + i, values);
        });
      }
    }
  });
}

[[gnu::flatten]] void narrow_row(Format format, const float* from, int64_t count, void* to) {
  const auto each = [&](auto convert) __attribute__((always_inline)) {
    for_each_vector(count, [&](int64_t i, Part part) {
      const Halves halves = convert(part.load(from + i));
      __builtin_memcpy(static_cast<uint16_t*>(to) + i, &halves, part.count() * sizeof(uint16_t));
    });
  };
  if (info(format).exponent_bits < 8) return each([](Vec x) { return to_float16(x); });
  each([](Vec x) { return narrowed<uint16_t>(round_to_bfloat16(x)); });
}

}  // namespace

[[gnu::flatten]] bool quantize_to_bytes(const InputRows& request) {
#if defined(KILN_AVX2)
  if (request.columns >= 4 * kLanes && request.columns % 4 == 0 && request.offset == 0 &&
      request.from.first != request.to.first && quantize_long_rows(request)) {
    return false;
  }
#endif
  return quantize_rows<uint8_t>(request);
}

[[gnu::flatten]] bool quantize_to_pairs(const InputRows& request) { return quantize_rows<uint16_t>(request); }

[[gnu::flatten]] bool round_to_pairs(const InputRows& request) {
  const InputRows block = request;
  encode_each<uint16_t>(block, [](Vec x, int64_t, Part) { return round_to_bfloat16(x); });
  return false;
}

bool round_weights_to_pairs(Rows<const float> from, int64_t rows, int64_t width, void* to) {
  auto* words = static_cast<float*>(to);
  for (int64_t row = 0; row < rows; row += 2, words += width) {
    const float* first = from.first + row * from.stride;
    for (int64_t column = 0; column < width; column += kLanes) {
      Unsigned word = round_to_bfloat16(load(first + column));
      if (row + 1 < rows) word |= round_to_bfloat16(load(first + from.stride + column)) << 16;
      store(words + column, __builtin_bit_cast(Vec, word));
    }
  }
  return false;
}

[[gnu::flatten]] void widen_to_bfloat16(const PackedPanel& request, Range rows, void* to) {
  const PackedPanel panel = request;
  with_weight_format(panel.format, [&]<Format kFormat> {
    if constexpr (info(kFormat).is_integer()) {
      constexpr int kPairs = info(kFormat).per_word() / 2;
      each_packed_word<kFormat>(panel, rows, [&](Vec word, int64_t row, int64_t column, auto finish) {
        // A byte is exact in bfloat16. A scaled one is finite, and its halves may go away from zero.
        const auto rounded = [&](int index) {
          return __builtin_bit_cast(Unsigned, finish(number_of<kFormat>(word, index))) + 0x8000;
        };
        KILN_UNROLL
        for (int k = 0; k < kPairs; ++k) {
          store(static_cast<float*>(to) + (row * kPairs + k) * panel.width + column,
                __builtin_bit_cast(Vec, rounded(2 * k) >> 16 | (rounded(2 * k + 1) & 0xffff0000)));
        }
      });
    }
  });
}

void add_conversion_kernels(Microkernels& table) {
  table.widen_block = widen_block;
  table.narrow_row = narrow_row;
  table.quantize_planes = quantize_planes;
  table.round_rows = round_rows;
}

}  // namespace kiln::kernels::KILN_ISA
