#include "kernels/reduce/pooling.h"

#include <numeric>

namespace kiln::kernels {
namespace {

std::vector<PoolRun> runs_of(const std::vector<PoolSpan>& spans) {
  std::vector<PoolRun> runs;
  for (const PoolSpan& span : spans) {
    if (!runs.empty() && span.count == runs.back().span.count && span.divisor == runs.back().span.divisor) {
      PoolRun& run = runs.back();
      if (run.windows == 1) run.stride = span.first - run.span.first;
      if (span.first == run.span.first + run.windows * run.stride) {
        ++run.windows;
        continue;
      }
    }
    runs.push_back({span, 1, 1});
  }
  return runs;
}

}  // namespace

Pooling::Pooling(const Sizes& shape, const std::vector<std::vector<PoolSpan>>& spans, const CpuContext& cpu)
    : cpu_(cpu),
      batch_(shape[0]),
      channels_(shape[1]),
      line_pixels_(shape.back()),
      image_floats_(shape[1] * shape.back()),
      columns_(spans.back()),
      runs_(runs_of(columns_)),
      rows_{{{0}, 1}} {
  for (size_t axis = spans.size() - 1; axis-- > 0; image_floats_ *= shape[axis + 2]) {
    std::vector<Lines> widened;
    for (const PoolSpan& span : spans[axis]) {
      for (const Lines& inner : rows_) {
        Lines& lines = widened.emplace_back(Lines{{}, inner.divisor * span.divisor});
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
          static_cast<float>(lines.divisor),
          y + index * std::ssize(columns_) * channels_};
}

void Pooling::forward(void (*pool_row)(const PoolRow&), const float* x, float* y) const {
  cpu_.split(batch_ * std::ssize(rows_), static_cast<double>(batch_ * image_floats_) / 4, [&](Range range, int) {
    for (int64_t index = range.begin; index < range.end; ++index) pool_row(row_at(index, x, y));
  });
}

void Pooling::planar(PoolOp op, DType dtype, const void* x, void* y, void* dx) const {
  const auto pool_row = kernels_for(dtype, *cpu_.micro).pool_planar_row[static_cast<int>(op)];
  const int64_t image_bytes = image_floats_ * size_of(dtype);
  const int64_t row_bytes = std::ssize(columns_) * size_of(op == PoolOp::MaxIndex ? DType::Int64 : dtype);
  if (rows_.empty())
    return static_cast<void>(std::fill_n(static_cast<std::byte*>(dx), batch_ * image_bytes, std::byte{}));
  // Windows overlap, so the way back takes whole images.
  const bool is_gradient = op >= PoolOp::MaxGradient;
  const int64_t together = is_gradient ? std::ssize(rows_) : 1;
  cpu_.split(batch_ * std::ssize(rows_) / together, static_cast<double>(batch_ * image_floats_), [&](Range range, int) {
    int64_t image = range.begin * together / std::ssize(rows_);
    int64_t row = range.begin * together % std::ssize(rows_);
    for (int64_t index = range.begin * together; index < range.end * together; ++index) {
      std::byte* sums = is_gradient ? static_cast<std::byte*>(dx) + image * image_bytes : nullptr;
      if (is_gradient && row == 0) std::fill_n(sums, image_bytes, std::byte{});
      const Lines& lines = rows_[row];
      pool_row({static_cast<const std::byte*>(x) + image * image_bytes, lines.offsets.data(), std::ssize(lines.offsets),
                runs_.data(), std::ssize(runs_), lines.divisor, static_cast<std::byte*>(y) + index * row_bytes, sums});
      row = row + 1 == std::ssize(rows_) ? 0 : row + 1;
      image += row == 0 ? 1 : 0;
    }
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
