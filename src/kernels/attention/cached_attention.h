#pragma once

#include "kernels/attention/attention.h"

namespace kiln::kernels {

/// Masked attention over a cache of fixed length. It never reads the keys after the last that the mask lets through,
/// and for a few queries it reads the others where they lie.
class CachedAttention {
 public:
  CachedAttention(const AttentionShape& shape, const CpuContext& cpu);

  int64_t scratch_bytes() const { return streams_ ? scratch_.bytes() : whole_.scratch_bytes(); }
  void run(const AttentionCall& call) const;

 private:
  int64_t visible_keys(const float* mask) const;
  void stream(const AttentionCall& call, int64_t keys) const;

  AttentionShape shape_;
  CpuContext cpu_;
  Attention whole_;
  bool streams_;
  /// Where each distinct row of the mask starts.
  Sizes mask_rows_;
  ScratchPlan scratch_;
  Area<int32_t> positions_;
  Area<> weights_;
};

}  // namespace kiln::kernels
