#pragma once

#include "kernels/gemm/layer.h"

namespace kiln::kernels {

/// A layer that lays out its own float32 weights.
class SelfPackingLayer : public Layer, public Packer {
 public:
  using Layer::Layer;

  const Packer* packer() const override { return this; }
  int64_t packed_bytes() const override { return packed_floats() * kFloatBytes; }
  void pack(const std::byte* plain, std::byte* packed) const override {
    pack_floats(reinterpret_cast<const float*>(plain), reinterpret_cast<float*>(packed));
  }

 private:
  virtual int64_t packed_floats() const = 0;
  virtual void pack_floats(const float* weights, float* packed) const = 0;
};

}  // namespace kiln::kernels
