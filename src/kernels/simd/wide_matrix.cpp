// The register tile of a product in float64, or in 64-bit integers that wrap.
#include "kernels/simd/numbers.h"
#include "kernels/simd/table.h"

namespace kiln::kernels::KILN_ISA {
namespace {

template <class Number>
void multiply_wide(const WideTile& request) {
  using Numbers = Vector<Number>;
  const WideTile tile = request;
  const Number* a[kWideTileRows];
  KILN_UNROLL
  for (int row = 0; row < kWideTileRows; ++row) a[row] = static_cast<const Number*>(tile.a) + tile.rows[row];
  Numbers sums[kWideTileRows][2] = {};
  const auto* b = static_cast<const Numbers*>(tile.panel);
  for (int64_t k = 0; k < tile.depth; ++k, b += 2) {
    const int64_t at = tile.depths[k];
    KILN_UNROLL
    for (int row = 0; row < kWideTileRows; ++row) {
      sums[row][0] += a[row][at] * b[0];
      sums[row][1] += a[row][at] * b[1];
    }
  }
  auto* to = static_cast<Numbers*>(tile.sums);
  KILN_UNROLL
  for (int i = 0; i < 2 * kWideTileRows; ++i) to[i] = sums[i / 2][i % 2];
}

}  // namespace

void add_wide_kernels(Microkernels& table) {
  table.multiply_doubles = multiply_wide<double>;
  table.multiply_integers = multiply_wide<uint64_t>;
}

}  // namespace kiln::kernels::KILN_ISA
