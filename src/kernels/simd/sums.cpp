// Sums of a float32 block's rows or columns.
#include "kernels/simd/table.h"
#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// Sums every `stride`th vector in four chains, which hides latency and shortens the path of rounding errors.
KILN_INLINE Vec sum_vectors(const float* first, int64_t count, int64_t stride, Part part) {
  Vec sums[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    KILN_UNROLL
    for (int chain = 0; chain < 4; ++chain) sums[chain] += part.load(first + (i + chain) * stride);
  }
  for (; i < count; ++i) sums[0] += part.load(first + i * stride);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

void add_row_sums(const float* block, int64_t rows, int64_t columns, double* totals, int64_t totals_step) {
  const int64_t whole = columns / kLanes;
  for (int64_t row = 0; row < rows; ++row, block += columns) {
    const Vec rest = Part(columns % kLanes).load(block + whole * kLanes);
    totals[row * totals_step] += sum_of_lanes(sum_vectors(block, whole, kLanes, Part(kLanes)) + rest);
  }
}

void add_up_rows(Rows<const float> block, int64_t rows, int64_t columns, float* totals) {
  for_each_vector(columns, [&](int64_t i, Part part) {
    part.store(totals + i, part.load(totals + i) + sum_vectors(block.first + i, rows, block.stride, part));
  });
}

void add_column_sums(const float* block, int64_t rows, int64_t columns, double* totals) {
  using Totals = double __attribute__((vector_size(kLanes * 8)));
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) {
    const Vec sums = sum_vectors(block + column, rows, columns, Part(kLanes));
    Totals total;
    __builtin_memcpy(&total, totals + column, sizeof total);
    total += __builtin_convertvector(sums, Totals);
    __builtin_memcpy(totals + column, &total, sizeof total);
  }
  if (column == columns) return;
  const Vec sums = sum_vectors(block + column, rows, columns, Part(columns - column));
  for (int i = 0; column + i < columns; ++i) totals[column + i] += sums[i];
}

}  // namespace

void add_sum_kernels(Microkernels& table) {
  table.add_row_sums = add_row_sums;
  table.add_up_rows = add_up_rows;
  table.add_column_sums = add_column_sums;
}

}  // namespace kiln::kernels::KILN_ISA
