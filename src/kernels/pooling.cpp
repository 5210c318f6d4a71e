#include "kernels/pooling.h"

namespace kiln::kernels {

Pooling::Pooling(const Sizes& shape, const std::vector<std::vector<PoolSpan>>& spans, const Machine& machine)
    : machine_(machine),
      batch_(shape[0]),
      channels_(shape[1]),
      image_floats_(shape[1] * shape.back()),
      columns_(spans.back()),
      rows_{{{0}, 1}} {
  for (size_t axis = spans.size() - 1; axis-- > 0; image_floats_ *= shape[axis + 2]) {
    std::vector<Lines> widened;
    for (const PoolSpan& span : spans[axis]) {
      for (const Lines& inner : rows_) {
        Lines& lines = widened.emplace_back(Lines{{}, inner.divisor * static_cast<float>(span.divisor)});
        for (int64_t i = 0; i < span.count; ++i) {
          for (int64_t offset : inner.offsets)
            lines.offsets.push_back((span.first + i * span.step) * image_floats_ + offset);
        }
      }
    }
    rows_ = std::move(widened);
  }
}

PoolRow Pooling::row_at(int64_t index, const float* x, float* y) const {
  const Lines& lines = rows_[index % rows_.size()];
  return {x + index / std::ssize(rows_) * image_floats_,
          lines.offsets.data(),
          std::ssize(lines.offsets),
          columns_.data(),
          std::ssize(columns_),
          channels_,
          lines.divisor,
          y + index * std::ssize(columns_) * channels_};
}

void Pooling::forward(void (*pool_row)(const PoolRow&), const float* x, float* y) const {
  machine_.split(batch_ * std::ssize(rows_), static_cast<double>(batch_ * image_floats_) / 4, [&](Range range, int) {
    for (int64_t index = range.begin; index < range.end; ++index) pool_row(row_at(index, x, y));
  });
}

}  // namespace kiln::kernels
