#pragma once

#include "kiln/tensor.h"

namespace kiln::engine {

/// What a layer's constant weights allow an algorithm to assume. The defaults are for unknown ones.
struct WeightFacts {
  /// For 8 bits, the largest magnitude of the sum of the weights of inputs 2i and 2i + 1 at one tap, and that of the
  /// sum of an output's weights of one sign.
  int64_t pair_sum = INT32_MAX;
  int64_t channel_sum = INT32_MAX;
  /// For floats, whether some output ignores some taps of its window altogether, as a causal mask makes it.
  bool has_masked_taps = false;
};

/// For weights that are [outputs, inputs, taps...] or, if transposed, [inputs, outputs].
WeightFacts facts_of(const Tensor& weights, bool is_transposed);

}  // namespace kiln::engine
