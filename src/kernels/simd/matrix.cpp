#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {
namespace {

struct FloatTerms {
  using Sums = Vec;
  KILN_INLINE static Vec start(const PanelProduct& /*product*/, int /*column*/) { return Vec{}; }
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
  KILN_INLINE static Vec to_floats(Vec sums) { return sums; }
};

}  // namespace

void add_matrix_kernels(Microkernels& table) {
  table.panel_vectors = kPanelVectors;
  table.tile_rows = tile_rows(kPanelVectors);
  table.multiply_panel = multiply_panel<FloatTerms>;
}

}  // namespace kiln::kernels::KILN_ISA
