// Products of bfloat16 pairs with float32 sums. The tests' generic vectors imitate the instruction.
#include "kernels/simd/table.h"
#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {

#if defined(KILN_AVX512) || defined(KILN_NEON) || defined(KILN_IMITATE_X86)
namespace {

struct BFloat16Compute {
  using Sums = Vec;
  KILN_INLINE static Vec repeat(const float* word) { return repeat_word(word); }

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

}  // namespace

void add_bf16_kernels(Microkernels& table, Extensions extensions) {
  if (!extensions.bf16_products) return;
  use_bfloat16_packers(describe(table, "bf16_", Format::BFloat16, Format::BFloat16, multiply_panel<BFloat16Compute>));
}
#else
void add_bf16_kernels(Microkernels& /*table*/, Extensions /*extensions*/) {}
#endif

}  // namespace kiln::kernels::KILN_ISA
