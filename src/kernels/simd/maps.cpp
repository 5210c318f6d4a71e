// Operations as loops over memory: the long ones in float32, and all in float64.
#include "kernels/simd/arithmetic.h"
#include "kernels/simd/table.h"

namespace kiln::kernels::KILN_ISA {
namespace {

template <Arithmetic kOperation, class V>
[[gnu::flatten]] void map(const void* a, const void* b, const void* c, void* y, int64_t vectors) {
  for (int64_t at = 0; at < vectors * kLanes; at += kLanes) {
    const auto operand = [&](const void* from, int number) {
      return number < operand_count(kOperation) ? bit_cast<V>(load(static_cast<const float*>(from) + at)) : V{};
    };
    store(static_cast<float*>(y) + at, bit_cast<Vec>(apply<kOperation>(operand(a, 0), operand(b, 1), operand(c, 2))));
  }
}

template <int kNumber = 0>
void add_maps(Microkernels& table) {
  constexpr auto kOperation = static_cast<Arithmetic>(kNumber);
  for (int held = 0; held < operand_count(kOperation); ++held) {
    if constexpr (!is_inlined(kOperation)) table.arithmetic[kNumber][held].map = map<kOperation, Vec>;
    if constexpr (has_float64_form(kOperation)) table.float64_arithmetic[kNumber][held].map = map<kOperation, Doubles>;
  }
  if constexpr (kNumber + 1 < kArithmeticCount) add_maps<kNumber + 1>(table);
}

}  // namespace

void add_map_kernels(Microkernels& table) { add_maps(table); }

}  // namespace kiln::kernels::KILN_ISA
