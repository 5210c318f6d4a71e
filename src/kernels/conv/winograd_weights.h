#pragma once

#include "kernels/conv/winograd_tiles.h"
#include "kernels/gemm/panel_weights.h"

namespace kiln::kernels {

/// With this few tiles, transforming each weight where it is used beats a pass that stores them all.
constexpr int64_t kMaxTilesForLateWeights = 128;

/// Transforms a convolution's weights a slice of one panel at a time: from where they lie or, if they are prepacked,
/// from the panels that direct convolution reads. Inputs are counted in the kernel's words.
class WinogradWeights {
 public:
  WinogradWeights(const WinogradTiles& tiles, const WinogradKernels& variant, const MatrixKernel& kernel,
                  const LayerOptions& options, const CpuContext& cpu);

  const Packer& packing() const { return packing_; }
  int64_t slice_inputs() const { return slice_inputs_; }
  void transform(const Weights& weights, int64_t panel, int64_t first_input, float* to, int64_t point_stride) const;

  /// The memory that a slice of prepacked weights comes from.
  Prefetch source_of(const Weights& weights, int64_t panel, int64_t first_input) const;
  /// This point's share of what the next slice comes from.
  Prefetch share_of_next(const Weights& weights, int64_t panel, int64_t first_input, int64_t point) const;

 private:
  Range depths_of(Range inputs) const {
    return {inputs.begin * kernel_.depth_alignment, inputs.end * kernel_.depth_alignment};
  }
  /// Copies some inputs of one tap to dense rows of words.
  void gather(const Weights& weights, int64_t panel, int64_t tap, Range inputs, float* to) const;

  WinogradTiles tiles_;
  const WinogradKernels& variant_;
  const MatrixKernel& kernel_;
  const Microkernels& micro_;
  PanelWeights packing_;
  bool prepacked_;
  int64_t slice_inputs_;
};

}  // namespace kiln::kernels
