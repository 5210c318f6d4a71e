#include "kernels/convolution.h"

namespace kiln::kernels {
namespace {

Contraction as_contraction(const ConvShape& shape) {
  Contraction result{.batch = {{shape.groups, shape.inputs * shape.x_channel, shape.w_group, shape.outputs}},
                     .rows = {{.size = shape.batch, .a = shape.x_batch, .c = shape.y_batch}},
                     .columns = {.size = shape.outputs, .b = shape.w_output},
                     .bias_per_batch = true};
  for (const ConvAxis& axis : shape.axes) {
    result.rows.push_back({.size = axis.output, .a = axis.x * axis.stride, .c = axis.y});
    result.depth.push_back({axis.taps, axis.x * axis.dilation, axis.w});
  }
  result.depth.push_back({shape.inputs, shape.x_channel, shape.w_input});
  return result;
}

// The same loops with the window as the rows and the pixels as the depth.
Contraction as_weight_gradient(const ConvShape& shape) {
  Contraction result{.batch = {{shape.groups, shape.inputs * shape.x_channel, shape.outputs, shape.w_group}},
                     .depth = {{shape.batch, shape.x_batch, shape.y_batch}},
                     .columns = {.size = shape.outputs, .b = 1}};
  for (const ConvAxis& axis : shape.axes) {
    result.rows.push_back({.size = axis.taps, .a = axis.x * axis.dilation, .c = axis.w});
    result.depth.push_back({axis.output, axis.x * axis.stride, axis.y});
  }
  result.rows.push_back({.size = shape.inputs, .a = shape.x_channel, .c = shape.w_input});
  return result;
}

class DirectConvolution : public Layer {
 public:
  DirectConvolution(const ConvShape& shape, Contraction (*loops)(const ConvShape&), const LayerOptions& options,
                    const Machine& machine)
      : Layer(machine),
        input_(shape, machine),
        product_(plan_contraction(loops(input_.shape()), options, machine)),
        copy_(scratch_.add(input_.floats())),
        product_scratch_(scratch_.add<std::byte>(product_->scratch_bytes())) {}

  std::string name() const override { return "conv_" + product_->name(); }
  std::string packing_name() const override { return product_->packing_name(); }
  int64_t packed_floats() const override { return product_->packed_floats(); }
  void pack(const float* weights, float* packed) const override { product_->pack(weights, packed); }

  void run(const LayerCall& call) const override {
    product_->run({input_.prepare(call.x, copy_.in(call.scratch)), call.weights, call.y, call.epilogue,
                   product_scratch_.in(call.scratch)});
  }

 private:
  PaddedInput input_;
  std::unique_ptr<Layer> product_;
  Area<> copy_;
  Area<std::byte> product_scratch_;
};

}  // namespace

PaddedInput::PaddedInput(const ConvShape& shape, const Machine& machine)
    : machine_(machine), source_(shape), padded_(shape) {
  const auto reads_in_place = [](const ConvAxis& axis) { return axis.pad == 0 && !axis.is_padded(); };
  const bool is_windowed = std::ranges::any_of(shape.axes, [](const ConvAxis& axis) { return axis.taps > 1; });
  needed_ = !std::ranges::all_of(shape.axes, reads_in_place) || (is_windowed && shape.x_channel != 1);
  if (!needed_) return;
  padded_.x_channel = 1;
  padded_.x_batch = shape.groups * shape.inputs;
  for (size_t i = padded_.axes.size(); i-- > 0;) {
    ConvAxis& axis = padded_.axes[i];
    axis.input = axis.reach();
    axis.pad = 0;
    axis.x = padded_.x_batch;
    padded_.x_batch = element_count({padded_.x_batch, axis.input});
  }
  element_count({padded_.batch, padded_.x_batch});
}

const float* PaddedInput::prepare(const float* x, float* copy) const {
  if (!needed_) return x;
  const ConvAxis& width = source_.width();
  const int64_t channels = source_.groups * source_.inputs;
  const int64_t planes = padded_.axes[0].input;
  const int64_t rows = padded_.height().input;
  const int64_t columns = padded_.width().input;
  const Range inside{std::clamp<int64_t>(width.pad, 0, columns),
                     std::clamp<int64_t>(width.pad + width.input, 0, columns)};
  machine_.split(source_.batch * planes * rows, static_cast<double>(floats()) / 4, [&](Range range, int) {
    for (int64_t line = range.begin; line < range.end; ++line) {
      float* to = copy + line * columns * channels;
      const int64_t plane = line / rows % planes - source_.axes[0].pad;
      const int64_t row = line % rows - source_.height().pad;
      if (plane < 0 || plane >= source_.axes[0].input || row < 0 || row >= source_.height().input ||
          inside.size() == 0) {
        std::fill_n(to, columns * channels, 0.0F);
        continue;
      }
      const float* from = x + line / rows / planes * source_.x_batch + plane * source_.axes[0].x +
                          row * source_.height().x + (inside.begin - width.pad) * width.x;
      std::fill_n(to, inside.begin * channels, 0.0F);
      machine_.micro->copy_block(
          {from, width.x, source_.x_channel, inside.size(), channels, to + inside.begin * channels, channels});
      std::fill(to + inside.end * channels, to + columns * channels, 0.0F);
    }
  });
  return copy;
}

std::unique_ptr<Layer> plan_convolution(const ConvShape& shape, const LayerOptions& options, const Machine& machine) {
  if (shape.is_depthwise()) return plan_depthwise(shape, options, machine);
  const WinogradKernels* variant = options.winograd ? choose_winograd(shape, options, machine) : nullptr;
  if (variant != nullptr) return plan_winograd(shape, *variant, options, machine);
  return std::make_unique<DirectConvolution>(shape, as_contraction, options, machine);
}

std::unique_ptr<Layer> plan_weight_gradient(const ConvShape& shape, const LayerOptions& options,
                                            const Machine& machine) {
  if (shape.is_depthwise()) return plan_depthwise_weight_gradient(shape, machine);
  const WinogradKernels* variant = options.winograd && shape.batch > 0 ? choose_winograd(shape, {}, machine) : nullptr;
  if (variant != nullptr) return plan_winograd_weight_gradient(shape, *variant, machine);
  return std::make_unique<DirectConvolution>(shape, as_weight_gradient, LayerOptions(), machine);
}

}  // namespace kiln::kernels
