#pragma once

#include "kernels/attention/attention.h"

namespace kiln::kernels {

/// Masked attention over a cache of fixed length. A query reads only the keys from the first to the last that the mask
/// lets through, and a few queries read them where they lie. So that is also the way for a few queries with no mask.
class CachedAttention {
 public:
  CachedAttention(const AttentionShape& shape, const CpuContext& cpu);

  /// Whether it would read the keys and values where they lie.
  static bool streams(const AttentionShape& shape);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(const AttentionCall& call) const;

 private:
  Range visible_keys(const float* mask) const;
  void stream(const AttentionCall& call, const Range* ranges, int64_t longest) const;

  AttentionShape shape_;
  CpuContext cpu_;
  Attention whole_;
  bool streams_;
  /// Where each distinct row of the mask starts, and the way from a query to its one.
  Sizes mask_rows_;
  MatrixStack distinct_;
  ScratchPlan scratch_;
  Area<Range> ranges_;
  Area<int32_t> positions_;
  Area<> weights_;
  Area<std::byte> whole_scratch_;
};

}  // namespace kiln::kernels
