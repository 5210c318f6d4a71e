#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {
namespace {

struct FloatCompute {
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

template <Format kFormat>
void widen_rows(const PackedPanel panel, Range rows, float* to) {
  constexpr int kCount = info(kFormat).per_word();
  const float* words = static_cast<const float*>(panel.words) + rows.begin * panel.width;
  for (int64_t row = rows.begin; row < rows.end;) {
    const int64_t group = panel.group_size > 0 ? row * kCount / panel.group_size : 0;
    const int64_t count =
        (panel.group_size > 0 ? smaller((group + 1) * panel.group_size / kCount, rows.end) : rows.end) - row;
    for (int64_t column = 0; column < panel.width; column += kLanes) {
      const auto each = [&](auto finish) __attribute__((always_inline)) {
        for (int64_t i = 0; i < count; ++i) {
          const Vec word = load(words + i * panel.width + column);
          KILN_UNROLL
          for (int k = 0; k < kCount; ++k)
            store(to + (i * kCount + k) * panel.width + column, finish(number_of<kFormat>(word, k)));
        }
      };
      if (panel.group_size == 0) {
        each([](Vec x) { return x; });
        continue;
      }
      const Vec scale = load_parameters(panel, panel.scales, group, column);
      const Vec zero = panel.zero_points != nullptr ? load_parameters(panel, panel.zero_points, group, column) : Vec{};
      each([&](Vec x) { return (x - zero) * scale; });
    }
    row += count;
    words += count * panel.width;
    to += count * kCount * panel.width;
  }
}

void widen_to_floats(const PackedPanel& panel, Range rows, void* to) {
  with_weight_format(panel.format, [&]<Format kFormat> { widen_rows<kFormat>(panel, rows, static_cast<float*>(to)); });
}

}  // namespace

void add_matrix_kernels(Microkernels& table) {
  describe<FloatCompute>(table, "", Format::Float32, Format::Float32).widen_weights = widen_to_floats;
}

}  // namespace kiln::kernels::KILN_ISA
