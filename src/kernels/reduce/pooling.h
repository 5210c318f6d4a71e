#pragma once

#include "kernels/reduce/lanes.h"

namespace kiln::kernels {

/// Pooling over dense channels-last data with one to three spatial axes.
class Pooling {
 public:
  /// `shape` is the input's [batch, channels, ...]; `spans` says what each result position reads on each spatial axis.
  Pooling(const Sizes& shape, const std::vector<std::vector<PoolSpan>>& spans, const CpuContext& cpu);

  void maximum(const float* x, float* y) const { forward(cpu_.micro->max_pool_row, x, y); }
  void average(const float* x, float* y) const { forward(cpu_.micro->average_pool_row, x, y); }

  void maximum_gradient(const float* x, const float* dy, float* dx) const {
    backward(cpu_.micro->max_pool_gradient_row, x, dy, dx);
  }
  void average_gradient(const float* dy, float* dx) const {
    backward(cpu_.micro->average_pool_gradient_row, dx, dy, dx);
  }

  /// For one channel of float32, float64 or int64. A gradient reads `y`, and only that of a maximum reads `x`.
  void planar(PoolOp op, DType dtype, const void* x, void* y, void* dx) const;

 private:
  /// The image rows that one row of the result reads.
  struct Lines {
    Sizes offsets;
    int64_t divisor;
  };

  void forward(void (*pool_row)(const PoolRow&), const float* x, float* y) const;
  void backward(void (*gradient_row)(const PoolGradientRow&), const float* x, const float* dy, float* dx) const;
  PoolRow row_at(int64_t index, const float* x, float* y) const;

  CpuContext cpu_;
  int64_t batch_;
  int64_t channels_;
  int64_t line_pixels_;
  int64_t image_floats_;
  std::vector<PoolSpan> columns_;
  std::vector<PoolRun> runs_;
  std::vector<Lines> rows_;
};

}  // namespace kiln::kernels
