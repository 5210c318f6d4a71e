#pragma once

#include "kernels/gemm/layer.h"

namespace kiln::kernels {

/// A layer that copies its input into scratch memory and runs another on the copy. The weights are all the other's.
class LayerOverCopy : public Layer {
 public:
  using Layer::Layer;

  std::string name() const override { return "conv_" + inner_->name(); }
  const Packer* packer() const override { return inner_->packer(); }
  Prefetch first_weights(const Weights& packed, int thread) const override {
    return inner_->first_weights(packed, thread);
  }
  int64_t derived_bytes() const override { return inner_->derived_bytes(); }
  std::string derived_name() const override { return inner_->derived_name(); }
  void derive(const std::byte* packed, std::byte* derived) const override { inner_->derive(packed, derived); }

 protected:
  /// Called once, by the constructor.
  void set_inner(std::unique_ptr<Layer> inner, int64_t copy_words) {
    inner_ = std::move(inner);
    copy_ = scratch_.add(copy_words);
    inner_scratch_ = scratch_.add<std::byte>(inner_->scratch_bytes());
  }

  const Layer& inner() const { return *inner_; }
  float* copy_in(const LayerCall& call) const { return copy_.in(call.scratch); }
  void run_inner(const LayerCall& call, const float* x, int32_t zero_point = 0) const {
    inner_->run(
        {x, call.weights, call.y, call.epilogue, inner_scratch_.in(call.scratch), call.upcoming, nullptr, zero_point});
  }

 private:
  std::unique_ptr<Layer> inner_;
  Area<> copy_;
  Area<std::byte> inner_scratch_;
};

}  // namespace kiln::kernels
