// Each pixel is rounded on its way into the padded copy, with scales of its own. So a loud one costs the others
// nothing.
#include "kernels/conv/layer_over_copy.h"
#include "kernels/conv/padded_input.h"
#include "kernels/gemm/matrix_choice.h"

namespace kiln::kernels {
namespace {

class DynamicConvolution : public LayerOverCopy {
 public:
  DynamicConvolution(const ConvShape& shape, const DynamicKernel& kernel, const WeightType& type, const CpuContext& cpu)
      : LayerOverCopy(cpu), shape_(shape), kernel_(kernel), input_(shape, kernel.row_words(shape.inputs), cpu) {
    set_inner(plan_rounded_gemm(loops(), kernel, type, cpu), input_.floats());
  }

  void run(const LayerCall& call) const override {
    float* copy = copy_in(call);
    // The padding's scales are zero.
    input_.fill(call.x, copy, 0, [&](const float* from, int64_t pixels, float* to, int) {
      kernel_.quantize({{from, shape_.width().x}, pixels, shape_.inputs, {to, input_.shape().inputs}});
    });
    run_inner(call, copy);
  }

 private:
  Contraction loops() const {
    ConvShape copy = input_.shape();
    copy.inputs = shape_.inputs;
    return as_contraction(copy);
  }

  ConvShape shape_;
  const DynamicKernel& kernel_;
  PaddedInput input_;
};

}  // namespace

std::unique_ptr<Layer> plan_dynamic_convolution(const ConvShape& shape, double rival_cycles,
                                                const LayerOptions& options, const CpuContext& cpu) {
  if (shape.groups != 1 || shape.x_channel != 1 || shape.inputs <= kImageChannels || options.has_long_rows() ||
      shape.inputs % info(options.weights.format).per_word() != 0) {
    return nullptr;
  }
  const DynamicKernel* kernel = choose_dynamic_kernel(shape.pixels(), shape.outputs, shape.inputs, options, *cpu.micro);
  if (kernel == nullptr) return nullptr;
  const auto products =
      static_cast<double>(shape.pixels()) * static_cast<double>(shape.taps() * shape.inputs * shape.outputs);
  if (products / kernel->rate >= rival_cycles) return nullptr;
  return std::make_unique<DynamicConvolution>(shape, *kernel, options.weights, cpu);
}

}  // namespace kiln::kernels
