#pragma once

#include <cstring>

#include "kernels/conv/convolution.h"

namespace kiln::kernels {

/// A copy of a convolution's input with its padding written out, so that a window is plain offsets.
class PaddedInput {
 public:
  /// In floats. An image whose channels are planes stays so, and an input with no padding is not copied.
  PaddedInput(const ConvShape& shape, const CpuContext& cpu);
  /// Channels last, with each group's in this many words.
  PaddedInput(const ConvShape& shape, int64_t group_words, const CpuContext& cpu);

  /// The convolution as it reads the copy, or the original where no copy is needed.
  const ConvShape& shape() const { return padded_; }
  int64_t floats() const { return needed_ ? padded_.batch * padded_.x_batch : 0; }
  /// Returns the input to read.
  const float* prepare(const float* x, float* copy) const;

  /// Fills the padding with a byte, and calls `copy_line(from, pixels, to, thread)` for the rest.
  template <class CopyLine>
  void fill(const float* x, float* copy, int padding, const CopyLine& copy_line) const {
    const ConvAxis& width = source_.width();
    const int64_t planes = padded_.axes[0].input;
    const int64_t rows = padded_.height().input;
    const int64_t columns = padded_.width().input;
    const int64_t pixel = padded_.width().x;
    const Range inside{std::clamp<int64_t>(width.pad, 0, columns),
                       std::clamp<int64_t>(width.pad + width.input, 0, columns)};
    const int64_t lines = source_.batch * channel_planes_ * planes * rows;
    cpu_.split(lines, static_cast<double>(floats()) / 4, [&](Range range, int thread) {
      for (int64_t line = range.begin; line < range.end; ++line) {
        float* to = copy + line * columns * pixel;
        const auto pad = [&](int64_t first, int64_t end) {
          if (end > first) std::memset(to + first * pixel, padding, (end - first) * pixel * kFloatBytes);
        };
        const int64_t image = line / rows / planes;
        const int64_t plane = line / rows % planes - source_.axes[0].pad;
        const int64_t row = line % rows - source_.height().pad;
        if (plane < 0 || plane >= source_.axes[0].input || row < 0 || row >= source_.height().input ||
            inside.size() == 0) {
          pad(0, columns);
          continue;
        }
        copy_line(x + image / channel_planes_ * source_.x_batch + image % channel_planes_ * source_.x_channel +
                      plane * source_.axes[0].x + row * source_.height().x + (inside.begin - width.pad) * width.x,
                  inside.size(), to + inside.begin * pixel, thread);
        pad(0, inside.begin);
        pad(inside.end, columns);
      }
    });
  }

 private:
  void lay_out(int64_t pixel_floats);

  CpuContext cpu_;
  ConvShape source_;
  ConvShape padded_;
  int64_t channel_planes_ = 1;
  bool needed_ = true;
};

}  // namespace kiln::kernels
