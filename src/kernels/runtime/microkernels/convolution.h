#pragma once

#include "kernels/runtime/microkernels/operands.h"

// The vector code of Winograd and depthwise convolution.
namespace kiln::kernels {

/// The least and the greatest of some pixels' largest magnitudes over their channels. A NaN counts as above infinity.
struct Magnitudes {
  float least;
  float greatest;
};

/// One square of pixels through a Winograd transform. The image side holds only `rows` by `columns` of the square,
/// and its `first` is the first pixel that it holds.
struct TileTransform {
  Pixels<const float> from;
  Pixels<float> to;
  Range rows;
  Range columns;
  int64_t channels;
  Epilogue epilogue;
};

/// F(outputs x outputs, taps x taps), which needs `points` = outputs + taps - 1 products along each axis.
struct WinogradKernels {
  using Transform = void (*)(const TileTransform&);
  int outputs;
  int taps;
  int points;
  Transform input;
  Transform weights;
  Transform output;
  /// For the weights' gradient: the transposes of `output` and of `weights`.
  Transform output_gradient;
  Transform weight_gradient;
};
constexpr int kWinogradVariants = 4;
/// The integer variant is exact for results below this in magnitude.
constexpr int64_t kMaxIntegerWinogradSum = int64_t{1} << 25;

/// The width of a window over narrow groups, and its greatest height.
constexpr int kGroupTaps = 3;

/// One result row of a depthwise convolution. `x` and `weights` start at the first row of taps that is in the image.
struct DepthwiseRow {
  Pixels<const float> x;
  Pixels<const float> weights;
  int64_t tap_rows;
  int64_t tap_columns;
  int64_t width;
  int64_t stride;
  int64_t dilation;
  int64_t pad;
  float* y;
  int64_t y_stride;
  int64_t y_width;
  int64_t channels;
  Epilogue epilogue;
  /// Where `x` is a ring of lines, those from `wrap_line` on lie `wrap` floats earlier.
  int64_t wrap_line = 0;
  int64_t wrap = 0;
  /// Above one, each channel reads this many: a power of two that divides the lanes. The row is then one vector of
  /// channels, with dense taps for each `turn` below `group`, by which channel `c` of `x` adds to channel `c ^ turn`.
  int64_t group = 1;
  int64_t turn_stride = 0;
};

}  // namespace kiln::kernels
