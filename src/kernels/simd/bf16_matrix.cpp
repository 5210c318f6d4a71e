// Products of bfloat16 pairs with float32 sums. The tests' generic vectors imitate the instruction.
#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {

#if defined(KILN_AVX512) || defined(KILN_NEON) || defined(KILN_IMITATE_X86)
namespace {

struct BFloat16Compute {
  using Sums = Vec;
  KILN_INLINE static Vec start(const PanelProduct& /*product*/, int /*column*/) { return Vec{}; }
  KILN_INLINE static Vec repeat(const float* word) { return repeat_word(word); }
  KILN_INLINE static Vec to_floats(Vec sums) { return sums; }

  KILN_INLINE static Vec add(Vec sums, Vec a, Vec b) {
#if defined(KILN_AVX512)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(KILN_NEON)
    asm(".arch armv8.2-a+bf16\n bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
#else
    for (int i = 0; i < 2; ++i) sums += number_of<Format::BFloat16>(a, i) * number_of<Format::BFloat16>(b, i);
#endif
    return sums;
  }
};

[[gnu::flatten]] bool round_input(const InputRows& request) {
  const InputRows block = request;
  encode_each<uint16_t>(block, [](Vec x, int64_t, Part) { return round_to_bfloat16(x); });
  return false;
}

void round_weights(const float* from, int64_t rows, int64_t width, void* to) {
  auto* words = static_cast<float*>(to);
  for (int64_t row = 0; row < rows; row += 2, from += 2 * width, words += width) {
    for (int64_t column = 0; column < width; column += kLanes) {
      Unsigned word = round_to_bfloat16(load(from + column));
      if (row + 1 < rows) word |= round_to_bfloat16(load(from + width + column)) << 16;
      store(words + column, __builtin_bit_cast(Vec, word));
    }
  }
}

}  // namespace

void add_bf16_kernels(Microkernels& table, Extensions extensions) {
  if (!extensions.bf16_products) return;
  MatrixKernel& kernel = describe<BFloat16Compute>(table, "bf16_", Format::BFloat16, Format::BFloat16);
  kernel.pack_input = round_input;
  kernel.pack_weights = round_weights;
}
#else
void add_bf16_kernels(Microkernels& /*table*/, Extensions /*extensions*/) {}
#endif

}  // namespace kiln::kernels::KILN_ISA
