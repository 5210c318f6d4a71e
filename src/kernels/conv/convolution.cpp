#include "kernels/conv/convolution.h"

#include "core/format.h"
#include "kernels/conv/layer_over_copy.h"
#include "kernels/conv/padded_input.h"

namespace kiln::kernels {
namespace {

// Where the loop over input channels goes among those over the taps, so that the innermost one is contiguous.
void add_channels(std::vector<Axis>& window, const ConvShape& shape, const Axis& channels) {
  window.insert(shape.x_channel == 1 ? window.end() : window.begin(), channels);
}

class DirectConvolution : public LayerOverCopy {
 public:
  DirectConvolution(const ConvShape& shape, Contraction (*loops)(const ConvShape&), const LayerOptions& options,
                    const CpuContext& cpu)
      : LayerOverCopy(cpu), input_(shape, cpu) {
    set_inner(plan_contraction(loops(input_.shape()), options, cpu), input_.floats());
  }

  void run(const LayerCall& call) const override { run_inner(call, input_.prepare(call.x, copy_in(call))); }

 private:
  PaddedInput input_;
};

}  // namespace

std::string ConvShape::weights_text() const {
  return message("{} by {}", Sizes{groups, outputs, inputs, axes[0].taps, axes[1].taps, axes[2].taps},
                 Sizes{w_group, w_output, w_input, axes[0].w, axes[1].w, axes[2].w});
}

Contraction as_contraction(const ConvShape& shape) {
  Contraction result{.batch = {{shape.groups, shape.inputs * shape.x_channel, shape.w_group, shape.outputs}},
                     .rows = {{.size = shape.batch, .a = shape.x_batch, .c = shape.y_batch}},
                     .columns = {.size = shape.outputs, .b = shape.w_output},
                     .bias_per_batch = true};
  for (const ConvAxis& axis : shape.axes) {
    result.rows.push_back({.size = axis.output, .a = axis.x * axis.stride, .c = axis.y});
    result.depth.push_back({axis.taps, axis.x * axis.dilation, axis.w});
  }
  add_channels(result.depth, shape, {shape.inputs, shape.x_channel, shape.w_input});
  return result;
}

Contraction as_weight_gradient(const ConvShape& shape) {
  Contraction result{.batch = {{shape.groups, shape.inputs * shape.x_channel, shape.outputs, shape.w_group}},
                     .depth = {{shape.batch, shape.x_batch, shape.y_batch}},
                     .columns = {.size = shape.outputs, .b = 1}};
  for (const ConvAxis& axis : shape.axes) {
    result.rows.push_back({.size = axis.taps, .a = axis.x * axis.dilation, .c = axis.w});
    result.depth.push_back({axis.output, axis.x * axis.stride, axis.y});
  }
  add_channels(result.rows, shape, {.size = shape.inputs, .a = shape.x_channel, .c = shape.w_input});
  return result;
}

std::unique_ptr<Layer> plan_convolution(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu) {
  if (options.weights.format == Format::Float32) {
    if (auto layer = plan_folded_depthwise(shape, options, cpu)) return layer;
    if (shape.is_depthwise()) return plan_depthwise(shape, options, cpu);
    if (auto layer = plan_narrow_groups(shape, options, cpu)) return layer;
  }
  const ConvAlgorithm floats = choose_float_algorithm(shape, options, cpu);
  if (options.input_zero_point) {
    const ConvAlgorithm integers = choose_integer_algorithm(shape, options, cpu);
    const bool pays = integers.cycles < floats.cycles && shape.pixels() > 1;
    return plan_narrow_convolution(shape, pays ? integers : floats, options, cpu);
  }
  if (auto layer = shape.taps() > 1 ? plan_dynamic_convolution(shape, floats.cycles, options, cpu) : nullptr)
    return layer;
  if (floats.winograd != nullptr) return plan_winograd(shape, floats, options, cpu);
  // Windows overlap, so each pixel is rounded once beforehand.
  const bool fills_words = shape.inputs % floats.kernel->depth_alignment == 0 ||
                           (options.prepacked && options.weights.format != Format::Float32);
  if (floats.kernel->input != Format::Float32 && shape.taps() > 1 && shape.pixels() > 1 && fills_words)
    return plan_narrow_convolution(shape, floats, options, cpu);
  return std::make_unique<DirectConvolution>(shape, as_contraction, options, cpu);
}

std::unique_ptr<Layer> plan_weight_gradient(const ConvShape& shape, const LayerOptions& options,
                                            const CpuContext& cpu) {
  if (auto layer = plan_folded_weight_gradient(shape, cpu)) return layer;
  if (shape.is_depthwise()) return plan_depthwise_weight_gradient(shape, cpu);
  const LayerOptions unpacked{.products = options.products,
                              .least_parts = options.least_parts,
                              .winograd = options.winograd && shape.batch > 0};
  if (const WinogradKernels* variant = choose_float_algorithm(shape, unpacked, cpu).winograd)
    return plan_winograd_weight_gradient(shape, *variant, cpu);
  return std::make_unique<DirectConvolution>(shape, as_weight_gradient, unpacked, cpu);
}

}  // namespace kiln::kernels
