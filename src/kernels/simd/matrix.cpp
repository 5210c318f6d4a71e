#include "kernels/simd/table.h"
#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {
namespace {

struct FloatCompute {
  using Sums = Vec;
  KILN_INLINE static Vec repeat(const float* x) { return splat(*x); }
  KILN_INLINE static Vec add(Vec sums, Vec a, Vec b) {
#if defined(KILN_AVX512) || defined(KILN_AVX2)
    // Left to itself, the compiler reorders the unrolled steps and moves the sums from register to register.
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    return sums + a * b;
#endif
  }
};

[[gnu::flatten]] void widen_to_floats(const PackedPanel& request, Range rows, void* to) {
  const PackedPanel panel = request;
  with_weight_format(panel.format, [&]<Format kFormat> {
    constexpr int kCount = info(kFormat).per_word();
    each_packed_word<kFormat>(panel, rows, [&](Vec word, int64_t row, int64_t column, auto finish) {
      KILN_UNROLL
      for (int k = 0; k < kCount; ++k)
        store(static_cast<float*>(to) + (row * kCount + k) * panel.width + column, finish(number_of<kFormat>(word, k)));
    });
  });
}

}  // namespace

void add_matrix_kernels(Microkernels& table) {
  describe(table, "", Format::Float32, Format::Float32, multiply_panel<FloatCompute>).widen_weights = widen_to_floats;
}

}  // namespace kiln::kernels::KILN_ISA
