#pragma once

#include <span>

#include "kernels/conv/winograd_tiles.h"

namespace kiln::kernels {

/// Direct convolution of the tiles that the range guard keeps from Winograd's transforms. Their windows are gathered a
/// batch at a time (im2col), and go through an ordinary layer. `unsafe` has a flag for each tile.
class DirectTiles {
 public:
  static DirectTiles forward(const WinogradTiles& tiles, LayerOptions options, const CpuContext& cpu);
  static DirectTiles weight_gradient(const WinogradTiles& tiles, const CpuContext& cpu);

  const Packer& packer() const { return *layer_->packer(); }
  int64_t scratch_bytes() const { return scratch_.bytes(); }

  /// Writes these tiles' results.
  void convolve(const LayerCall& call, const bool* unsafe) const;
  /// Adds these tiles' share to the gradient in `call.y`, and then applies the activation.
  void add_weight_gradient(const LayerCall& call, const bool* unsafe) const;

 private:
  using Pixel = WinogradTiles::Pixel;

  DirectTiles(const WinogradTiles& tiles, std::unique_ptr<Layer> layer, const CpuContext& cpu);

  /// Calls `body(pixels, is_last)` for each batch of result pixels, once their windows are gathered.
  template <class Body>
  void each_batch(const LayerCall& call, const bool* unsafe, const Body& body) const;
  void gather(const LayerCall& call, std::span<const Pixel> pixels) const;

  WinogradTiles tiles_;
  std::unique_ptr<Layer> layer_;
  CpuContext cpu_;
  ScratchPlan scratch_;
  Area<> windows_, results_;
  Area<std::byte> layer_scratch_;
};

}  // namespace kiln::kernels
