#include "kernels/reduce/pooling.h"

#include <numeric>

namespace kiln::kernels {

Pooling::Pooling(const Sizes& shape, const std::vector<std::vector<PoolSpan>>& spans, const CpuContext& cpu)
    : cpu_(cpu),
      batch_(shape[0]),
      channels_(shape[1]),
      line_pixels_(shape.back()),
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
  cpu_.split(batch_ * std::ssize(rows_), static_cast<double>(batch_ * image_floats_) / 4, [&](Range range, int) {
    for (int64_t index = range.begin; index < range.end; ++index) pool_row(row_at(index, x, y));
  });
}

// Windows overlap, so tasks divide the batch and the channels rather than the rows.
void Pooling::backward(void (*gradient_row)(const PoolGradientRow&), const float* x, const float* dy, float* dx) const {
  const int64_t vectors = divide_up(channels_, kMaxLanes);
  const int64_t parts = std::min<int64_t>(cpu_.threads() / std::gcd<int64_t>(batch_, cpu_.threads()), vectors);
  const int64_t line_floats = line_pixels_ * channels_;
  cpu_.split(batch_ * parts, static_cast<double>(batch_ * image_floats_) / 2, [&](Range range, int) {
    for (int64_t task = range.begin; task < range.end; ++task) {
      const Range part = share(vectors, parts, task % parts);
      const int64_t first = part.begin * kMaxLanes;
      const int64_t count = std::min(part.end * kMaxLanes, channels_) - first;
      float* image = dx + task / parts * image_floats_ + first;
      // Lines are cleared just before they are first added to, while they can stay in cache.
      int64_t cleared = 0;
      const auto clear_up_to = [&](int64_t end) {
        constexpr float kZero = 0;
        if (end > cleared)
          cpu_.micro->copy_block({&kZero, 0, 0, (end - cleared) / channels_, count, image + cleared, channels_});
        cleared = std::max(cleared, end);
      };
      for (int64_t index = 0; index < std::ssize(rows_); ++index) {
        const PoolRow row = row_at(task / parts * std::ssize(rows_) + index, x + first, const_cast<float*>(dy) + first);
        if (row.line_count > 0) clear_up_to(row.lines[row.line_count - 1] + line_floats);
        gradient_row({row, count, image});
      }
      clear_up_to(image_floats_);
    }
  });
}

}  // namespace kiln::kernels
