#pragma once

#include "kiln/tensor.h"

namespace kiln {

/// An input with no more channels than this is an image, and is read as it lies.
constexpr int64_t kImageChannels = 4;

/// How a convolution or pooling window moves. Each member has one entry for each spatial axis.
struct Window {
  Sizes stride;
  Sizes dilation;
  Sizes pad_before;
  Sizes pad_after;
};

/// The part of one axis that one pooled element reads, with the padding left out.
struct PoolSpan {
  int64_t first;
  int64_t count;
  int64_t step;
  /// This axis's factor of an average's divisor.
  int64_t divisor;
};

}  // namespace kiln
