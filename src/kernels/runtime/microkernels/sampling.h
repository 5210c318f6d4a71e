#pragma once

#include "kernels/runtime/microkernels/operands.h"

// The vector code that reads images between their pixels.
namespace kiln::kernels {

/// Samples are taken this many at a time.
constexpr int64_t kSampleBlock = 128;
constexpr int kMaxSampleRank = 3;
constexpr int kMaxSampleTaps = 4;

/// Where a tap beyond the image reads.
enum class TapPadding : uint8_t { Zeros, Border, Reflection };

/// How points become pixels and weights. A point's first coordinate is along the last axis. One tap is the nearest
/// pixel, and more lie evenly around the point.
struct SampleFilter {
  int rank;
  int taps;
  TapPadding padding;
  bool aligns_corners;
  /// By coordinate.
  int32_t sizes[kMaxSampleRank];
  /// By coordinate and tap: a cubic in the coordinate's fractional part, lowest power first.
  float polynomials[kMaxSampleRank][kMaxSampleTaps][4];
};

/// `corners` rows of `kSampleBlock`. A pixel is counted in row-major order, and is -1 beyond the image.
struct SampleTaps {
  int32_t* pixels;
  float* weights;
  int64_t corners;
  int64_t count;
};

/// Both sides are [pixel or sample, channel].
struct SampleBlock {
  SampleTaps taps;
  Pixels<float> image;
  Pixels<float> samples;
  int64_t channels;
};

/// Up to this many channels fill one short vector.
constexpr int64_t kQuad = 4;

struct SamplingKernels {
  /// `points` has a row of `kSampleBlock` for each coordinate. With `keeps_nan`, a tap whose weight is NaN reads a
  /// pixel wherever it lies.
  void (*find_taps)(const SampleFilter&, const float* points, bool keeps_nan, const SampleTaps&);
  void (*read_samples)(const SampleBlock&);
  /// The same from an image of dense pixels that are padded to `kQuad` channels, with one of zeros before the first.
  void (*read_quads)(const SampleBlock&);
  /// The transpose, which adds to the image.
  void (*spread_samples)(const SampleBlock&);
};

}  // namespace kiln::kernels
