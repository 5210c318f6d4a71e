#pragma once

#include "engine/plan.h"
#include "kernels/layer.h"

namespace kiln::engine {

/// A convolution or matrix product and its epilogue. Its step reads the input and the weights first, and the other
/// arrays at these places.
struct LayerStep {
  Node node;
  kernels::Epilogue fixed;
  int bias = -1;
  int addend = -1;
  int scale = -1;
  int scales = -1;
  int input_factors = -1;
  int result = -1;

  /// Over `packed` weights, unless that is null.
  kernels::LayerCall call_in(const Frame& frame, const float* packed) const;
  /// The packing of this layer's constant weights that `packer` makes.
  const float* packed_by(const kernels::Packer& packer, const Site& site) const;
  double flops(const Site& site) const;
  Launch bind(const Site& site) const;
};

}  // namespace kiln::engine
