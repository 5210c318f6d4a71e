// Products of 8-bit numbers. An extension's instruction is written as assembly, so that the compiler is never told of
// the extension and cannot use it elsewhere. The tests' generic vectors imitate x86's instruction and Arm's.
#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {
namespace {

struct IntegerCompute {
  using Sums = Ints;
  KILN_INLINE static Ints start(const PanelProduct& product, int column) {
    Ints compensation{};
    if (product.compensation != nullptr)
      __builtin_memcpy(&compensation, product.compensation + column, sizeof compensation);
    return compensation;
  }
  KILN_INLINE static Vec repeat(const float* word) { return repeat_word(word); }
  KILN_INLINE static Vec to_floats(Ints sums) { return __builtin_convertvector(sums, Vec); }
};

// Without an extension the numbers are held in 16 bits, since x86's older byte product saturates.
struct PairCompute : IntegerCompute {
  KILN_INLINE static Ints add(Ints sums, Vec a, Vec b) {
#if defined(KILN_AVX512) || defined(KILN_AVX2)
    Ints products;
    asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
    return sums;
#elif defined(KILN_NEON)
    const int16x8_t left = vreinterpretq_s16_f32(a);
    const int16x8_t right = vreinterpretq_s16_f32(b);
    return sums + vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
    const auto term = [&](int i) { return integer_of<Format::Int16>(a, i) * integer_of<Format::Int16>(b, i); };
    return sums + term(0) + term(1);
#endif
  }
};

#if defined(KILN_AVX512) || defined(KILN_AVX2) || defined(KILN_NEON) || defined(KILN_IMITATE_X86) || \
    defined(KILN_IMITATE_ARM)
#define KILN_BYTE_PRODUCTS
struct ByteCompute : IntegerCompute {
#if defined(KILN_NEON) || defined(KILN_IMITATE_ARM)
  static constexpr Format kInput = Format::Int8;
#else
  static constexpr Format kInput = Format::UInt8;
#endif

  KILN_INLINE static Ints add(Ints sums, Vec a, Vec b) {
#if defined(KILN_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(KILN_AVX2)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#elif defined(KILN_NEON)
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
#else
    for (int i = 0; i < 4; ++i) sums += integer_of<kInput>(a, i) * integer_of<Format::Int8>(b, i);
#endif
    return sums;
  }
};
#endif

template <class Narrow>
[[gnu::flatten]] bool quantize_input(const InputRows& request) {
  const InputRows block = request;
  const Vec least = splat(static_cast<float>(-block.zero_point));
  Ints nans{};
  encode_each<Narrow>(block, [&](Vec x, int64_t column, Part part) {
    const Vec bounded = clamp(x * part.load(block.factors + column), least, least + 255.0F);
    nans |= is_nan(bounded);
    return round_to_integer(bounded) + static_cast<uint32_t>(block.zero_point + block.offset);
  });
  return sum_of_lanes(__builtin_convertvector(nans, Vec)) != 0;
}

template <Format kFormat>
void widen_rows(const PackedPanel panel, Range rows, float* to) {
  constexpr int kPairs = info(kFormat).per_word() / 2;
  const float* words = static_cast<const float*>(panel.words) + rows.begin * panel.width;
  for (int64_t row = rows.begin; row < rows.end; ++row, words += panel.width, to += kPairs * panel.width) {
    for (int64_t column = 0; column < panel.width; column += kLanes) {
      const Vec word = load(words + column);
      KILN_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const auto low = __builtin_bit_cast(Unsigned, integer_of<kFormat>(word, 2 * i));
        const auto high = __builtin_bit_cast(Unsigned, integer_of<kFormat>(word, 2 * i + 1));
        store(to + i * panel.width + column, __builtin_bit_cast(Vec, (low & 0xffff) | high << 16));
      }
    }
  }
}

void widen_to_pairs(const PackedPanel& panel, Range rows, void* to) {
  with_weight_format(panel.format, [&]<Format kFormat> {
    if constexpr (info(kFormat).is_integer()) widen_rows<kFormat>(panel, rows, static_cast<float*>(to));
  });
}

}  // namespace

void add_integer_kernels(Microkernels& table, [[maybe_unused]] Extensions extensions) {
  MatrixKernel& pairs = describe<PairCompute>(table, "int8_", Format::Int16, Format::Int16, 2);
  pairs.pack_input = quantize_input<uint16_t>;
  pairs.widen_weights = widen_to_pairs;
#if defined(KILN_BYTE_PRODUCTS)
  if (extensions.byte_products)
    describe<ByteCompute>(table, "int8_", ByteCompute::kInput, Format::Int8).pack_input = quantize_input<uint8_t>;
#endif
}

}  // namespace kiln::kernels::KILN_ISA
