#pragma once

#include "kernels/conv/convolution.h"
#include "kernels/gemm/panel_weights.h"

namespace kiln::kernels {

struct BlockLayer : ConvShape {
  LayerOptions options;
};

/// The expansion or projection of a fused block, run on a band of rows that is in cache. A pointwise one rounds the
/// band as it comes, where narrow products pay. Every band reads all the weights again, so they are packed in the
/// kernel's own format.
class BlockProduct : public Packer {
 public:
  /// `loops` are the layer's, over its padded input. Calls will have about this many rows.
  BlockProduct(const BlockLayer& layer, const Contraction& loops, int64_t rows, const CpuContext& cpu);

  std::string packing_name() const override { return weights_.packing_name() + (takes_bytes() ? " with sums" : ""); }
  int64_t packed_bytes() const override { return sums_offset() + (takes_bytes() ? weights_.column_sums_bytes() : 0); }
  void pack(const std::byte* plain, std::byte* packed) const override;
  int64_t exact_count() const override { return weights_.exact_count(); }
  void unpack(const std::byte* packed, std::byte* plain) const override { weights_.unpack(packed, plain); }

  /// Goes before the block's own in a profile.
  std::string name() const { return dynamic_ != nullptr ? "dynamic_int8_" : kernel_.name; }
  const Walk& a_rows() const { return a_rows_; }
  int64_t depth() const { return depth_.count(); }
  int64_t columns() const { return weights_.panels().total(); }
  /// Whether it multiplies its rows where they lie, so that taking a few columns at a time repeats no work.
  bool reads_in_place() const { return row_words() == 0; }
  int64_t scratch_words(int64_t rows) const;
  /// The weights of the panel that has this column.
  Prefetch source_of(const std::byte* packed, int64_t column) const {
    return weights_.packed_source(packed, 0, column / weights_.panels().width(), {0, depth()});
  }

  /// `product` has its rows, its C and epilogue as they are for the first of the columns, and what to ask for at the
  /// last.
  void multiply(const LayerCall& call, Range columns, PanelProduct product, float* scratch) const;

 private:
  bool takes_bytes() const { return info(kernel_.input).is_integer(); }
  int64_t sums_offset() const { return round_up(weights_.packed_bytes(), kCacheLine); }
  int64_t row_words() const;
  /// Says whether it met a NaN that its format cannot hold.
  bool round_rows(const LayerCall& call, PanelProduct& product, float* to) const;

  const Microkernels& micro_;
  Walk a_rows_;
  Walk depth_;
  std::optional<int> zero_point_;
  const DynamicKernel* dynamic_;
  const MatrixKernel& kernel_;
  PanelWeights weights_;
  Sizes segments_;
};

}  // namespace kiln::kernels
