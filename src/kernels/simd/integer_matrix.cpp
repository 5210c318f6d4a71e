// Products of 8-bit numbers. An extension's instruction is written as assembly, so that the compiler is never told of
// the extension and cannot use it elsewhere.
#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {
namespace {

struct IntegerTerms {
  using Sums = Ints;
  KILN_INLINE static Ints start(const PanelProduct& product, int column) {
    Ints starts{};
    if (product.starts != nullptr) __builtin_memcpy(&starts, product.starts + column, sizeof starts);
    return starts;
  }
  KILN_INLINE static Vec repeat(const float* word) { return repeat_word(word); }
  KILN_INLINE static Vec to_floats(Ints sums) { return __builtin_convertvector(sums, Vec); }
};

// Without an extension the numbers are held in 16 bits, since x86's older byte product saturates.
struct PairTerms : IntegerTerms {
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
    const auto term = [&](int i) { return element_of<Element::Int16>(a, i) * element_of<Element::Int16>(b, i); };
    return sums + __builtin_convertvector(term(0) + term(1), Ints);
#endif
  }
};

#if defined(KILN_AVX512) || defined(KILN_AVX2) || defined(KILN_NEON)
#define KILN_BYTE_PRODUCTS
struct ByteTerms : IntegerTerms {
#if defined(KILN_NEON)
  static constexpr Element kInput = Element::Int8;
#else
  static constexpr Element kInput = Element::UInt8;
#endif

  KILN_INLINE static Ints add(Ints sums, Vec a, Vec b) {
#if defined(KILN_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(KILN_AVX2)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
#endif
    return sums;
  }
};
#endif

}  // namespace

void add_integer_kernels(Microkernels& table, [[maybe_unused]] Extensions extensions) {
  table.integer_input = Element::Int16;
  table.multiply_integer_panel = multiply_panel<PairTerms>;
#if defined(KILN_BYTE_PRODUCTS)
  if (!extensions.byte_products) return;
  table.integer_input = ByteTerms::kInput;
  table.multiply_integer_panel = multiply_panel<ByteTerms>;
#endif
}

}  // namespace kiln::kernels::KILN_ISA
