#include "kernels/runtime/self_check.h"

#include <algorithm>
#include <span>
#include <vector>

namespace kiln::kernels {
namespace {

// Two tiles and a part of one each way.
constexpr int64_t kRows = 37;
constexpr int64_t kColumns = 48;
constexpr int64_t kDepth = 140;

std::vector<float> product_on(const MatrixKernel& kernel) {
  const int64_t per_word = kernel.depth_alignment;
  const int64_t words = kDepth / per_word;
  std::vector<float> a(kRows * words);
  std::vector<float> b(words * kColumns);
  const auto put = [](Format format, int64_t number, std::vector<float>& to, int64_t position) {
    const auto value = static_cast<float>(number);
    encode(format, &value, 1, reinterpret_cast<std::byte*>(to.data()), position);
  };
  for (int64_t k = 0; k < kDepth; ++k) {
    for (int64_t row = 0; row < kRows; ++row) put(kernel.input, (row * 7 + k * 3) % 23, a, row * kDepth + k);
    for (int64_t column = 0; column < kColumns; ++column)
      put(kernel.weights, (column * 5 + k) % 19 - 9, b, (k / per_word * kColumns + column) * per_word + k % per_word);
  }
  std::vector<float> c(kRows * kColumns);
  const int64_t segment = 0;
  for (int64_t column = 0; column < kColumns; column += kernel.tile_columns) {
    kernel.multiply({.rows = kRows,
                     .columns = std::min<int64_t>(kernel.tile_columns, kColumns - column),
                     .a = {a.data(), words},
                     .a_step = 1,
                     .segments = &segment,
                     .segment_count = 1,
                     .depth = words,
                     .b = b.data() + column,
                     .b_stride = kColumns,
                     .c = {c.data() + column, kColumns}});
  }
  return c;
}

}  // namespace

bool kernels_agree(const Microkernels& table) {
  const std::vector<float> expected = product_on(table.float_kernel());
  return std::ranges::all_of(
      std::span(table.matrix_kernels, table.matrix_kernel_count),
      [&](const MatrixKernel& kernel) { return kernel.input == Format::Float32 || product_on(kernel) == expected; });
}

}  // namespace kiln::kernels
