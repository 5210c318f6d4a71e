#pragma once

#include <cstdint>
#include "core/window.h"

// The vector code of pooling.
namespace kiln::kernels {

/// One result row of pooling over dense channels-last data. `lines` are the offsets of the image rows it reads.
struct PoolRow {
  const float* x;
  const int64_t* lines;
  int64_t line_count;
  const PoolSpan* spans;
  int64_t span_count;
  int64_t channels;
  /// The lines' factor of an average's divisor.
  float divisor;
  float* y;
};

/// The way back through a PoolRow, whose `y` is then the incoming gradient. It adds to `count` channels of `dx`,
/// which is laid out like `x`.
struct PoolGradientRow {
  PoolRow row;
  int64_t count;
  float* dx;
};

enum class PoolOp : uint8_t { Max, MaxIndex, Average, MaxGradient, AverageGradient };
constexpr int kPoolOpCount = 5;

/// Neighbouring windows of one size, each `stride` after the last.
struct PoolRun {
  PoolSpan span;
  int64_t windows;
  int64_t stride;
};

/// One result row of pooling over one channel, which has under 2^31 elements. `lines` are the offsets of the image
/// rows it reads. A gradient reads `y` and adds to `dx`, which is laid out like `x`.
struct PlanarPoolRow {
  const void* x;
  const int64_t* lines;
  int64_t line_count;
  const PoolRun* runs;
  int64_t run_count;
  /// The lines' factor of an average's divisor.
  int64_t divisor;
  void* y;
  void* dx;
};

}  // namespace kiln::kernels
