#pragma once

#include "kernels/conv/block_product.h"
#include "kernels/conv/padded_input.h"

namespace kiln::kernels {

/// A depthwise convolution with what comes around it in an inverted residual. Each reads the last one's dense result.
struct BlockShape {
  std::optional<BlockLayer> expansion;
  ConvShape depthwise;
  /// At most one of these follows: a 1x1 convolution, or each channel's sum over each image.
  std::optional<BlockLayer> projection;
  bool sums = false;
};

/// Each part's own call, over packed weights. Results that only the block reads are not written.
struct BlockCall {
  LayerCall expansion, depthwise, projection;
  float* sums;
  std::byte* scratch;
};

/// Runs a block depth first, a few rows at a time, so that its wide tensors never leave L2.
class DepthwiseBlock {
 public:
  /// Null where the parts are better run one by one.
  static std::unique_ptr<DepthwiseBlock> plan(const BlockShape& shape, const CpuContext& cpu);

  /// If not, the caller runs the projection afterwards.
  bool projects() const { return projection_.has_value(); }
  const Packer& expansion_weights() const { return expansion_.value(); }
  const Packer& depthwise_weights() const { return *taps_->packer(); }
  const Packer& projection_weights() const { return projection_.value(); }

  std::string name() const;
  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(const BlockCall& call) const;
  Prefetch first_weights(const std::byte* expansion, int thread) const;

 private:
  /// Each task takes one run of rows, counted across the batch, and one of channels.
  struct Division {
    int64_t row_parts;
    int64_t channel_parts;
    int64_t band_rows;
    bool projects;
  };

  struct Task;

  DepthwiseBlock(const BlockShape& shape, const Division& division, const CpuContext& cpu);

  int64_t rows() const { return shape_.batch * shape_.height().output; }
  Range channels_of(int64_t part) const;
  Range lines_of(Range band) const;
  float* ring_of(const Task& task, Range slice) const;
  void expand(const Task& task, Range slice, Range lines, Prefetch afterwards) const;
  void describe_rows(const Task& task, Range band) const;
  void convolve(const Task& task, Range slice, Range band) const;
  void project(const Task& task, Range band, Prefetch afterwards) const;
  void add_up(const BlockCall& call) const;

  CpuContext cpu_;
  ConvShape shape_;
  Division division_;
  bool sums_;
  std::optional<PaddedInput> input_;
  std::optional<BlockProduct> expansion_;
  std::unique_ptr<Layer> taps_;
  std::optional<BlockProduct> projection_;
  int64_t projected_stride_ = 0;
  int64_t pixel_stride_;
  /// The channels that are expanded and convolved at a time. Each such slice has its own ring of lines.
  int64_t slice_channels_;
  int64_t ring_lines_ = 0;
  ScratchPlan scratch_;
  Area<> padded_, ring_, band_, rounded_, partial_sums_;
  Area<int64_t> offsets_;
  Area<DepthwiseRow> rows_;
};

}  // namespace kiln::kernels
