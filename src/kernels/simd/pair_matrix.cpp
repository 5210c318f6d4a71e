// Products of 16-bit integers, which take any 8-bit numbers, and Winograd's transforms of them.
#include "kernels/simd/dot_products.h"
#include "kernels/simd/table.h"
#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {
namespace {

template <bool kHasVnni>
struct PairCompute {
  using Sums = Ints;
  static constexpr bool kMayKeepIntegers = true;
  KILN_INLINE static Vec repeat(const float* word) { return repeat_word(word); }

  KILN_INLINE static Ints add(Ints sums, Vec a, Vec b) {
#if defined(KILN_X86)
    if constexpr (!kHasVnni) {
      Ints products;
      asm volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
    } else if constexpr (kLanes == 16) {
      asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    } else {
      asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    }
    return sums;
#else
    const auto term = [&](int i) { return integer_of<Format::Int16>(a, i) * integer_of<Format::Int16>(b, i); };
    return wrapping_sum(sums, term(0) + term(1));
#endif
  }
};

// Numbers `2 * index` and the next of each word, as 16-bit integers.
template <Format kFormat>
KILN_INLINE Vec pair_of(Vec word, int index) {
#if defined(KILN_AVX2)
  if constexpr (info(kFormat).bits == 8) {
    // Each byte goes to the top of a half, and a shift brings it down with its sign.
    const Ints picks = (lane_numbers() & 3) * 0x04000400 + (index == 0 ? 0x01800080 : 0x03800280);
    return __builtin_bit_cast(
        Vec, _mm256_srai_epi16(
                 _mm256_shuffle_epi8(__builtin_bit_cast(__m256i, word), __builtin_bit_cast(__m256i, picks)), 8));
  }
#endif
  const auto low = __builtin_bit_cast(Unsigned, integer_of<kFormat>(word, 2 * index));
  const auto high = __builtin_bit_cast(Unsigned, integer_of<kFormat>(word, 2 * index + 1));
  return __builtin_bit_cast(Vec, (low & 0xffff) | high << 16);
}

[[gnu::flatten]] void widen_to_pairs(const PackedPanel& panel, Range rows, void* widened) {
  const int64_t width = panel.width;
  with_weight_format(panel.format, [&]<Format kFormat> {
    if constexpr (info(kFormat).is_integer()) {
      constexpr int kPairs = info(kFormat).per_word() / 2;
      const float* words = static_cast<const float*>(panel.words) + rows.begin * width;
      auto* to = static_cast<float*>(widened);
      for (int64_t row = rows.begin; row < rows.end; ++row, words += width, to += kPairs * width) {
        for (int64_t column = 0; column < width; column += kLanes) {
          const Vec word = load(words + column);
          KILN_UNROLL
          for (int i = 0; i < kPairs; ++i) store(to + i * width + column, pair_of<kFormat>(word, i));
        }
      }
    }
  });
}

}  // namespace

void add_pair_kernels([[maybe_unused]] Microkernels& table, [[maybe_unused]] Extensions extensions) {
  [[maybe_unused]] const auto add = [&](void (*multiply)(const PanelProduct&), int instructions) {
    MatrixKernel& kernel = describe(table, "int16_", Format::Int16, Format::Int16, multiply, instructions);
    kernel.pack_input = quantize_to_pairs;
    kernel.widen_weights = widen_to_pairs;
  };
#if defined(KILN_X86)
  if (extensions.byte_products) return add(multiply_panel<PairCompute<true>>, 1);
#endif
  // Anywhere else these products are no faster than floats.
#if defined(KILN_AVX2) || defined(KILN_IMITATE_X86)
  add(multiply_panel<PairCompute<false>>, 2);
#endif
}

}  // namespace kiln::kernels::KILN_ISA
