#include "kernels/gemm/layer.h"

namespace kiln::kernels {

void copy_as_floats(const Microkernels& micro, Format format, const void* from, BlockCopy copy) {
  if (format == Format::Float32) {
    copy.from = static_cast<const float*>(from);
    return micro.copy_block(copy);
  }
  if (copy.column_stride == 1 || copy.columns == 1)
    return micro.widen_block(
        {format, {from, copy.row_stride}, copy.rows, copy.columns, {copy.to, copy.to_stride}, copy.pad});
  // A few columns at a time are widened into L1, and transposed from there.
  constexpr int64_t kRows = 128;
  constexpr int64_t kStride = kRows + kMaxLanes;
  alignas(kCacheLine) float wide[kMaxLanes * kStride];
  for (int64_t column = 0; column < copy.columns; column += kMaxLanes) {
    for (int64_t row = 0; row < copy.rows; row += kRows) {
      const int64_t rows = std::min(kRows, copy.rows - row);
      const int64_t columns = std::min<int64_t>(kMaxLanes, copy.columns - column);
      const auto widen = [&](int64_t first, int64_t count) {
        const int64_t offset = (row + first) * copy.row_stride + column * copy.column_stride;
        micro.widen_block({format,
                           {after_numbers(format, from, offset), copy.column_stride},
                           columns,
                           count,
                           {wide + first, kStride}});
      };
      if (copy.row_stride == 1) widen(0, rows);
      for (int64_t i = 0; copy.row_stride != 1 && i < rows; ++i) widen(i, 1);
      micro.copy_block(
          {wide, 1, kStride, rows, columns, copy.to + row * copy.to_stride + column, copy.to_stride, copy.pad});
    }
  }
}

}  // namespace kiln::kernels
