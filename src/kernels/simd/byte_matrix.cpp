// Products of 8-bit integers.
#include "kernels/simd/dot_products.h"
#include "kernels/simd/table.h"
#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {
namespace {

template <Ints kAdd(Ints, Vec, Vec)>
struct ByteCompute {
  using Sums = Ints;
  KILN_INLINE static Vec repeat(const float* word) { return repeat_word(word); }
  KILN_INLINE static Ints add(Ints sums, Vec a, Vec b) { return kAdd(sums, a, b); }
};

}  // namespace

void add_byte_kernels([[maybe_unused]] Microkernels& table, [[maybe_unused]] Extensions extensions) {
#if defined(KILN_BYTE_PRODUCTS)
  if (extensions.byte_products) {
    describe(table, "int8_", kByteInput, Format::Int8, multiply_panel<ByteCompute<add_byte_products>>).pack_input =
        quantize_to_bytes;
    return;
  }
#endif
#if defined(KILN_X86)
  MatrixKernel& kernel =
      describe(table, "int8_", Format::UInt8, Format::Int8, multiply_panel<ByteCompute<add_bounded_products>>, 3);
  kernel.pack_input = quantize_to_bytes;
  kernel.needs_bounded_pairs = true;
#endif
}

}  // namespace kiln::kernels::KILN_ISA
