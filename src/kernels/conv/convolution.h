#pragma once

#include <array>

#include "kernels/gemm/contraction.h"

namespace kiln::kernels {

/// One spatial axis of a convolution: result `i` reads input `i * stride + tap * dilation - pad`, or zero outside.
/// `x`, `w` and `y` are its strides in the input, the weights and the result.
struct ConvAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad = 0;
  int64_t x = 0;
  int64_t w = 0;
  int64_t y = 0;

  /// How many input positions, padding included, the results read.
  int64_t reach() const { return (output - 1) * stride + (taps - 1) * dilation + 1; }
  bool is_padded() const { return pad > 0 || reach() - pad > input; }
};

/// The result's channels are contiguous. The input and the weights may have any layout.
struct ConvShape {
  int64_t batch;
  int64_t groups;
  /// Channels in one group.
  int64_t inputs;
  int64_t outputs;
  /// Depth, height and width; a convolution of lower rank leaves the first ones at their defaults.
  std::array<ConvAxis, 3> axes;
  int64_t x_batch;
  int64_t x_channel;
  int64_t y_batch;
  int64_t w_group;
  int64_t w_output;
  int64_t w_input;

  const ConvAxis& height() const { return axes[1]; }
  const ConvAxis& width() const { return axes[2]; }
  int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  int64_t pixels() const { return batch * axes[0].output * axes[1].output * axes[2].output; }
  /// What decides where each weight is.
  std::string weights_text() const;
  bool is_planar() const { return axes[0].output == 1 && axes[0].taps == 1 && axes[0].pad == 0; }
  bool is_depthwise() const { return inputs == 1 && outputs == 1 && groups > 1 && x_channel == 1; }
};

/// The loops of a convolution that has no padding.
Contraction as_contraction(const ConvShape& shape);
/// The same loops with the window as the rows and the pixels as the depth.
Contraction as_weight_gradient(const ConvShape& shape);

/// Chooses among direct, depthwise and Winograd convolution, and among their formats.
std::unique_ptr<Layer> plan_convolution(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu);

/// `shape` is the transposed convolution's own, except that `stride` and `pad` say which of its results each of
/// its inputs reaches: input `i` adds to result `i * stride + tap * dilation - pad`.
std::unique_ptr<Layer> plan_transposed_convolution(const ConvShape& shape, const LayerOptions& options,
                                                   const CpuContext& cpu);

/// Null unless the groups are so narrow that the depthwise kernel, which fills a vector with several, should run them.
std::unique_ptr<Layer> plan_narrow_groups(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu);
/// The row of a planar depthwise result with this number, counted across the batch.
DepthwiseRow depthwise_row_at(const ConvShape& shape, const LayerCall& call, Pixels<const float> weights,
                              int64_t index);
std::unique_ptr<Layer> plan_depthwise(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu);

/// Null unless a depthwise layer has too few channels for a vector, which neighbouring pixels can then fill.
std::unique_ptr<Layer> plan_folded_depthwise(const ConvShape& shape, const LayerOptions& options,
                                             const CpuContext& cpu);
std::unique_ptr<Layer> plan_folded_weight_gradient(const ConvShape& shape, const CpuContext& cpu);

/// How a dense convolution runs, and an estimate of one core's cycles for it.
struct ConvAlgorithm {
  const MatrixKernel* kernel;
  /// Null for direct convolution.
  const WinogradKernels* winograd = nullptr;
  /// Whether prepacked weights have their transform kept beside them. If not, each call makes it again in cache.
  bool keeps_transform = false;
  double cycles = 0;
};

/// The best in floats, and the best over an input that is rounded to bytes first.
ConvAlgorithm choose_float_algorithm(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu);
ConvAlgorithm choose_integer_algorithm(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu);

/// For the integer variant, the shape's inputs are words of two.
std::unique_ptr<Layer> plan_winograd(const ConvShape& shape, const ConvAlgorithm& algorithm,
                                     const LayerOptions& options, const CpuContext& cpu);

/// Runs an algorithm on a copy of the input in its kernel's format.
std::unique_ptr<Layer> plan_narrow_convolution(const ConvShape& shape, const ConvAlgorithm& algorithm,
                                               const LayerOptions& options, const CpuContext& cpu);

/// Null unless rounding the input to integers as it comes is allowed, and beats an algorithm that takes these cycles.
std::unique_ptr<Layer> plan_dynamic_convolution(const ConvShape& shape, double rival_cycles,
                                                const LayerOptions& options, const CpuContext& cpu);

/// The gradient of a convolution's weights, as a layer whose "weights" are the incoming gradient, laid out like the
/// convolution's result. It writes dense [taps..., inputs, outputs], which is what `shape` must say of the weights.
std::unique_ptr<Layer> plan_weight_gradient(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu);
std::unique_ptr<Layer> plan_depthwise_weight_gradient(const ConvShape& shape, const CpuContext& cpu);
std::unique_ptr<Layer> plan_winograd_weight_gradient(const ConvShape& shape, const WinogradKernels& variant,
                                                     const CpuContext& cpu);

}  // namespace kiln::kernels
