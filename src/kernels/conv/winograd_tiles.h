#pragma once

#include "kernels/conv/convolution.h"
#include "kernels/gemm/range_guard.h"

namespace kiln::kernels {

/// The squares that a Winograd variant cuts a convolution's result into, numbered across the whole batch.
/// On the points' side a tile is one vector of channels at each point, `point_stride` floats apart.
class WinogradTiles {
 public:
  struct Pixel {
    int64_t image;
    int64_t row;
    int64_t column;
  };

  WinogradTiles(const ConvShape& shape, const WinogradKernels& variant)
      : shape_(shape),
        variant_(variant),
        down_(divide_up(shape.height().output, variant.outputs)),
        across_(divide_up(shape.width().output, variant.outputs)) {}

  const ConvShape& shape() const { return shape_; }
  int64_t count() const { return shape_.batch * down_ * across_; }
  int64_t points() const { return int64_t{variant_.points} * variant_.points; }

  template <class T>
  Pixels<T> at_points(T* first, int64_t point_stride) const {
    return {first, variant_.points * point_stride, point_stride};
  }

  void transform_input(const float* x, int64_t tile, Range channels, float* to, int64_t point_stride) const {
    const Patch patch = patch_of(x + channels.begin, tile);
    variant_.input({patch.pixels, at_points(to, point_stride), patch.rows, patch.columns, channels.size()});
  }

  /// In place of a transform.
  void clear(int64_t channels, float* to, int64_t point_stride) const {
    for (int64_t point = 0; point < points(); ++point) std::fill_n(to + point * point_stride, channels, 0.0F);
  }

  bool is_safe_input(const Microkernels& micro, const float* x, int64_t tile) const {
    const Patch patch = patch_of(x, tile);
    return is_safe_to_mix(micro, patch.pixels, patch.rows.size(), patch.columns.size(), shape_.inputs);
  }

  /// Deals a block of the weights among the points, so that each one's product can ask for its share.
  Prefetch share_of_weights(const float* weights, Range inputs, Range outputs, int64_t point) const {
    const int64_t taps = int64_t{variant_.taps} * variant_.taps;
    const int64_t parts = points() / taps;
    const int64_t tap = point / parts;
    if (tap >= taps) return {};
    weights += tap / variant_.taps * shape_.height().w + tap % variant_.taps * shape_.width().w +
               inputs.begin * shape_.w_input + outputs.begin * shape_.w_output;
    const bool by_inputs = shape_.w_output == 1;
    const int64_t stride = by_inputs ? shape_.w_input : shape_.w_output;
    const Range pieces = share((by_inputs ? inputs : outputs).size(), parts, point % parts);
    return {weights + pieces.begin * stride, (by_inputs ? outputs : inputs).size() * kFloatBytes, pieces.size(),
            stride * kFloatBytes};
  }

  /// Where a tile starts in the result, and how much of it is inside.
  Pixel corner(int64_t tile) const { return {image_of(tile), row_of(tile), column_of(tile)}; }
  int64_t output_offset(Pixel pixel) const {
    return pixel.image * shape_.y_batch + pixel.row * shape_.height().y + pixel.column * shape_.width().y;
  }
  int64_t output_offset(int64_t tile) const { return output_offset(corner(tile)); }
  Range output_rows(int64_t tile) const {
    return {0, std::min<int64_t>(variant_.outputs, shape_.height().output - row_of(tile))};
  }
  Range output_columns(int64_t tile) const {
    return {0, std::min<int64_t>(variant_.outputs, shape_.width().output - column_of(tile))};
  }

 private:
  /// The part of a tile's input that is not padding.
  struct Patch {
    Pixels<const float> pixels;
    Range rows;
    Range columns;
  };

  Patch patch_of(const float* x, int64_t tile) const {
    const ConvAxis& height = shape_.height();
    const ConvAxis& width = shape_.width();
    const int64_t top = row_of(tile) - height.pad;
    const int64_t left = column_of(tile) - width.pad;
    const Range rows = held(top, height.input);
    const Range columns = held(left, width.input);
    x += image_of(tile) * shape_.x_batch;
    if (rows.size() > 0 && columns.size() > 0) x += (top + rows.begin) * height.x + (left + columns.begin) * width.x;
    return {{x, height.x, width.x}, rows, columns};
  }

  int64_t image_of(int64_t tile) const { return tile / (down_ * across_); }
  int64_t row_of(int64_t tile) const { return tile / across_ % down_ * variant_.outputs; }
  int64_t column_of(int64_t tile) const { return tile % across_ * variant_.outputs; }

  Range held(int64_t start, int64_t size) const {
    return {std::clamp<int64_t>(-start, 0, variant_.points), std::clamp<int64_t>(size - start, 0, variant_.points)};
  }

  ConvShape shape_;
  WinogradKernels variant_;
  int64_t down_;
  int64_t across_;
};

}  // namespace kiln::kernels
