#include "kernels/conv/direct_tiles.h"

namespace kiln::kernels {
namespace {

// Enough to pay for reading the weights. It is fixed so that every image size shares one packing.
constexpr int64_t kBatchPixels = 144;

// The same weights over a batch of dense images, each the size of one window.
ConvShape over_windows(ConvShape shape) {
  int64_t floats = shape.inputs;
  for (size_t i = shape.axes.size(); i-- > 0;) {
    ConvAxis& axis = shape.axes[i];
    axis = {.input = axis.taps, .taps = axis.taps, .x = floats, .w = axis.w, .y = shape.outputs};
    floats *= axis.taps;
  }
  shape.batch = kBatchPixels;
  shape.x_batch = floats;
  shape.y_batch = shape.outputs;
  return shape;
}

}  // namespace

DirectTiles DirectTiles::forward(const WinogradTiles& tiles, LayerOptions options, const CpuContext& cpu) {
  options.winograd = false;
  options.products = Format::Float32;
  options.only_one_row = false;
  return {tiles, plan_convolution(over_windows(tiles.shape()), options, cpu), cpu};
}

DirectTiles DirectTiles::weight_gradient(const WinogradTiles& tiles, const CpuContext& cpu) {
  return {tiles, plan_weight_gradient(over_windows(tiles.shape()), {.winograd = false}, cpu), cpu};
}

DirectTiles::DirectTiles(const WinogradTiles& tiles, std::unique_ptr<Layer> layer, const CpuContext& cpu)
    : tiles_(tiles),
      layer_(std::move(layer)),
      cpu_(cpu),
      windows_(scratch_.add(kBatchPixels * tiles.shape().taps() * tiles.shape().inputs)),
      results_(scratch_.add(kBatchPixels * tiles.shape().outputs)),
      layer_scratch_(scratch_.add<std::byte>(layer_->scratch_bytes())) {}

// Padding, and the rest of a short batch, are zeros.
void DirectTiles::gather(const LayerCall& call, std::span<const Pixel> pixels) const {
  const ConvShape& shape = tiles_.shape();
  const ConvAxis& height = shape.height();
  const ConvAxis& width = shape.width();
  const int64_t floats = shape.taps() * shape.inputs;
  cpu_.split(kBatchPixels, static_cast<double>(kBatchPixels * floats) / 4, [&](Range range, int) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      float* window = windows_.in(call.scratch) + i * floats;
      std::fill_n(window, floats, 0.0F);
      for (int64_t tap = 0; i < std::ssize(pixels) && tap < shape.taps(); ++tap) {
        const int64_t row = pixels[i].row + tap / width.taps - height.pad;
        const int64_t column = pixels[i].column + tap % width.taps - width.pad;
        if (row < 0 || row >= height.input || column < 0 || column >= width.input) continue;
        std::copy_n(call.x + pixels[i].image * shape.x_batch + row * height.x + column * width.x, shape.inputs,
                    window + tap * shape.inputs);
      }
    }
  });
}

template <class Body>
void DirectTiles::each_batch(const LayerCall& call, const bool* unsafe, const Body& body) const {
  std::array<Pixel, kBatchPixels> pixels;
  size_t count = 0;
  const auto flush = [&](bool is_last) {
    const std::span<const Pixel> batch(pixels.data(), count);
    gather(call, batch);
    body(batch, is_last);
    count = 0;
  };
  for (int64_t tile = 0; tile < tiles_.count(); ++tile) {
    if (!unsafe[tile]) continue;
    const Pixel corner = tiles_.corner(tile);
    for (int64_t row = 0; row < tiles_.output_rows(tile).end; ++row) {
      for (int64_t column = 0; column < tiles_.output_columns(tile).end; ++column) {
        if (count == pixels.size()) flush(false);
        pixels[count++] = {corner.image, corner.row + row, corner.column + column};
      }
    }
  }
  if (count > 0) flush(true);
}

void DirectTiles::convolve(const LayerCall& call, const bool* unsafe) const {
  const int64_t outputs = tiles_.shape().outputs;
  float* results = results_.in(call.scratch);
  each_batch(call, unsafe, [&](std::span<const Pixel> pixels, bool) {
    layer_->run({windows_.in(call.scratch), call.weights, results, {}, layer_scratch_.in(call.scratch)});
    for (int64_t i = 0; i < std::ssize(pixels); ++i) {
      const int64_t offset = tiles_.output_offset(pixels[i]);
      cpu_.micro->finish_scaled_row(results + i * outputs, 1, call.y + offset, outputs,
                                    shifted(call.epilogue, 0, offset));
    }
  });
}

void DirectTiles::add_weight_gradient(const LayerCall& call, const bool* unsafe) const {
  const int64_t outputs = tiles_.shape().outputs;
  float* gradients = results_.in(call.scratch);
  each_batch(call, unsafe, [&](std::span<const Pixel> pixels, bool is_last) {
    std::fill_n(gradients, kBatchPixels * outputs, 0.0F);
    for (int64_t i = 0; i < std::ssize(pixels); ++i)
      std::copy_n(call.weights.floats() + tiles_.output_offset(pixels[i]), outputs, gradients + i * outputs);
    Epilogue epilogue = call.epilogue;
    epilogue.bias = nullptr;
    epilogue.addend = call.y;
    if (!is_last) epilogue.activation = Activation::None;
    layer_->run({windows_.in(call.scratch), Weights::of(gradients), call.y, epilogue, layer_scratch_.in(call.scratch)});
  });
}

}  // namespace kiln::kernels
