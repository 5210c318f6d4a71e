#pragma once

#include "kernels/runtime/microkernels.h"

// The vector code that reads and writes at indices. See microkernels.h.
namespace kiln::kernels {

/// A sparse matrix in CSR form times dense rows: row `i` of `y` is the sum of `weights[k]` times row `indices[k]` of
/// `x`, for `k` from `starts[i]` up to `starts[i + 1]`. A negative index adds nothing.
struct SparseRows {
  const int64_t* starts;
  const int64_t* indices;
  const float* weights;  // null for ones
  int64_t rows;
  Rows<const float> x;
  Rows<float> y;
  int64_t columns;
  /// What the sums start from. Only -0 leaves a lone -0 as it is.
  float zero = 0;
  /// Whether the rows of `x` are scattered over memory, and worth asking for ahead.
  bool is_far = false;
  /// Whether it keeps the largest term, or a NaN, in place of the sum.
  bool keeps_largest = false;
};

/// What a scatter makes of an element and the one that it meets in the table. NaN wins a maximum and a minimum.
enum class Meeting : uint8_t { Replace, Add, Multiply, Max, Min };

/// Picks the same columns of each row. Both sides are at least a vector wide, and the last vector of a row of `y`
/// overlaps the one before it. Each vector has a window, which is the first of a vector of columns of `x`, and a pick
/// within that for each lane. If no window holds them all, it is -1 and the picks count from the row's start.
struct ColumnSelection {
  const int32_t* windows;
  const int32_t* picks;
  Rows<const float> x;
  Rows<float> y;
  int64_t rows;
  int64_t columns;
};

/// Adds one block to another, whose rows may overlap.
struct BlockSum {
  Pixels<const float> from;
  Pixels<float> to;
  int64_t rows;
  int64_t columns;
};

struct LookupKernels {
  /// Whether all are from zero up to `extent`.
  bool (*are_below)(const int64_t* indices, int64_t count, int64_t extent);
  void (*sparse_rows)(const SparseRows&);
  void (*meet_row)(Meeting, const float* arriving, int64_t count, float* row);
  void (*select_columns)(const ColumnSelection&);
  void (*add_block)(const BlockSum&);
};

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
