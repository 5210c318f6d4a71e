#include "kernels/data/copy.h"

#include "kernels/runtime/strided_loop.h"

namespace kiln::kernels {
namespace {

constexpr int64_t kBlockElements = 8192;

// Follows the destination's order, but brings the source's contiguous axis next to it so that blocks can transpose.
// Every other element is quicker to pick out than that.
LoopNest arrange(LoopNest nest) {
  std::vector<size_t> order = axes_of(nest);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) { return nest.strides[1][a] > nest.strides[1][b]; });
  nest = reordered(nest, order).merged(2);
  order = axes_of(nest);
  const auto contiguous =
      std::find_if(order.begin(), order.end() - 1, [&](size_t axis) { return nest.strides[0][axis] == 1; });
  if (contiguous != order.end() - 1 && nest.strides[0].back() != 2)
    std::rotate(contiguous, contiguous + 1, order.end() - 1);
  return reordered(nest, order);
}

}  // namespace

Copy::Copy(int64_t width, const Sizes& shape, const Sizes& from_strides, const Sizes& to_strides, const CpuContext& cpu)
    : cpu_(cpu),
      width_(width),
      count_(element_count(shape)),
      nest_(arrange({shape, {from_strides, to_strides}})),
      planes_(nest_) {
  planes_.sizes.resize(nest_.sizes.size() - 2);
  const bool transposes = *(nest_.strides[0].end() - 2) == 1;
  block_columns_ = std::clamp<int64_t>(nest_.sizes.back(), 1, transposes ? kBlockElements / 64 : kBlockElements);
  block_rows_ = kBlockElements / block_columns_;
}

void Copy::copy_block(const std::byte* from, std::byte* to, int64_t rows, int64_t columns) const {
  const int64_t from_row = *(nest_.strides[0].end() - 2);
  const int64_t to_row = *(nest_.strides[1].end() - 2);
  if (width_ == sizeof(float) && nest_.strides[1].back() == 1) {
    cpu_.micro->copy_block({reinterpret_cast<const float*>(from), from_row, nest_.strides[0].back(), rows, columns,
                            reinterpret_cast<float*>(to), to_row});
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    copy_run(width_, columns, from + row * from_row * width_, nest_.strides[0].back(), to + row * to_row * width_,
             nest_.strides[1].back());
  }
}

// Planes this small must not cost a division each.
void Copy::run_planes(const std::byte* from, std::byte* to) const {
  const int64_t rows = *(nest_.sizes.end() - 2);
  const int64_t columns = nest_.sizes.back();
  const size_t last = planes_.sizes.size() - 1;
  cpu_.split(count_ / (rows * columns), static_cast<double>(count_) / 4, [&](Range range, int) {
    for_each_run<2>(planes_, range, [&](const std::array<int64_t, 2>& offsets, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        copy_block(from + (offsets[0] + i * planes_.strides[0][last]) * width_,
                   to + (offsets[1] + i * planes_.strides[1][last]) * width_, rows, columns);
      }
    });
  });
}

void Copy::run(const void* from, void* to) const {
  if (count_ == 0) return;
  const size_t outer_rank = nest_.sizes.size() - 2;
  const int64_t rows = nest_.sizes[outer_rank];
  const int64_t columns = nest_.sizes.back();
  const int64_t across = divide_up(columns, block_columns_);
  const int64_t per_plane = across * divide_up(rows, block_rows_);
  if (per_plane == 1 && outer_rank > 0)
    return run_planes(static_cast<const std::byte*>(from), static_cast<std::byte*>(to));
  cpu_.split(count_ / (rows * columns) * per_plane, static_cast<double>(count_) / 4, [&](Range range, int) {
    for (int64_t block = range.begin; block < range.end; ++block) {
      const int64_t row = block % per_plane / across * block_rows_;
      const int64_t column = block % across * block_columns_;
      const auto offset = [&](const Sizes& strides) {
        return width_ * (offset_at(block / per_plane, nest_.sizes, strides, outer_rank) + row * strides[outer_rank] +
                         column * strides.back());
      };
      copy_block(static_cast<const std::byte*>(from) + offset(nest_.strides[0]),
                 static_cast<std::byte*>(to) + offset(nest_.strides[1]), std::min(block_rows_, rows - row),
                 std::min(block_columns_, columns - column));
    }
  });
}

}  // namespace kiln::kernels
