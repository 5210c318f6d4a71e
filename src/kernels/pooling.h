#pragma once

#include "kernels/machine.h"

namespace kiln::kernels {

/// Pooling over dense channels-last data with one to three spatial axes.
class Pooling {
 public:
  /// `shape` is the input's [batch, channels, ...]; `spans` says what each result position reads on each spatial axis.
  Pooling(const Sizes& shape, const std::vector<std::vector<PoolSpan>>& spans, const Machine& machine);

  void maximum(const float* x, float* y) const { forward(machine_.micro->max_pool_row, x, y); }
  void average(const float* x, float* y) const { forward(machine_.micro->average_pool_row, x, y); }

 private:
  /// The image rows that one row of the result reads.
  struct Lines {
    Sizes offsets;
    float divisor;
  };

  void forward(void (*pool_row)(const PoolRow&), const float* x, float* y) const;
  PoolRow row_at(int64_t index, const float* x, float* y) const;

  Machine machine_;
  int64_t batch_;
  int64_t channels_;
  int64_t image_floats_;
  std::vector<PoolSpan> columns_;
  std::vector<Lines> rows_;
};

}  // namespace kiln::kernels
