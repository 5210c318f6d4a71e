// The input is rounded to 8 bits on its way into the padded copy; from there the layer is an ordinary contraction, over
// words.
#include <array>
#include <atomic>
#include <limits>

#include "core/format.h"
#include "kernels/conv/padded_input.h"
#include "kernels/gemm/matrix_choice.h"
#include "kernels/gemm/panel_weights.h"

namespace kiln::kernels {
namespace {

const MatrixKernel& kernel_for(const ConvShape& shape, Format weights, const CpuContext& cpu) {
  const int64_t pixels = shape.batch * shape.axes[0].output * shape.height().output * shape.width().output;
  return choose_matrix_kernel({pixels, shape.outputs, shape.taps() * shape.inputs, weights, Format::UInt8}, *cpu.micro);
}

// The weights' loops, in the order of the copy's.
Contraction weights_of(ConvShape shape) {
  shape.x_channel = 1;
  return as_contraction(shape);
}

class IntegerConvolution : public Layer {
 public:
  IntegerConvolution(const ConvShape& shape, Format format, int zero_point, const CpuContext& cpu)
      : Layer(cpu),
        shape_(shape),
        kernel_(kernel_for(shape, format, cpu)),
        zero_point_(zero_point),
        offset_(info(kernel_.input).bits > 8 ? -zero_point : info(kernel_.input).min),
        words_(round_up(shape.inputs, info(format).per_word()) / kernel_.depth_alignment),
        input_(shape, words_, cpu),
        weights_(weights_of(shape), format, layout_for(format, kernel_), cpu),
        product_(plan_integer_gemm(as_contraction(input_.shape()), weights_of(shape), format, kernel_, cpu)),
        copy_(scratch_.add(input_.floats())),
        product_scratch_(scratch_.add<std::byte>(product_->scratch_bytes())) {
    if (shape.x_channel != 1) line_ = scratch_.add(shape.width().input * channels(), cpu.threads());
  }

  std::string name() const override { return product_->name(); }
  const Packer* packer() const override { return &weights_; }
  Prefetch first_weights(const Weights& packed, int thread) const override {
    return product_->first_weights(packed, thread);
  }

  // The compensation: the sums start at minus what the number that stands for zero will add to them.
  int64_t derived_bytes() const override {
    return (shape_.groups * shape_.outputs + kMaxLanes) * int64_t{sizeof(int32_t)};
  }
  std::string derived_name() const override { return message("compensation for {}", zero()); }
  void derive(const std::byte* packed, std::byte* derived) const override {
    std::fill_n(derived, derived_bytes(), std::byte{});
    const std::vector<float> ones(round_up(weights_.depth(), kMaxLanes), 1);
    const Panels& panels = weights_.panels();
    for (int64_t i = 0; zero() != 0 && i < shape_.groups * panels.count(); ++i) {
      const int64_t group = i / panels.count();
      const int64_t panel = i % panels.count();
      std::array<float, kMaxPanelWidth> totals{};  // exact, since the depth is limited
      micro_.multiply_row(
          {weights_.panel_of({packed}, {}, group, panel), ones.data(), weights_.depth(), totals.data()});
      std::transform(totals.begin(), totals.begin() + panels.columns(panel),
                     reinterpret_cast<int32_t*>(derived) + group * shape_.outputs + panels.first(panel),
                     [&](float total) { return static_cast<int32_t>(-zero() * static_cast<int64_t>(total)); });
    }
  }

  void run(const LayerCall& call) const override {
    std::atomic<bool> met_nan = false;
    float* copy = copy_.in(call.scratch);
    input_.fill(call.x, copy, zero(), [&](const float* from, int64_t pixels, float* to, int thread) {
      if (encode_line(call, from, pixels, to, thread)) met_nan = true;
    });
    LayerCall words{copy, call.weights, call.y, call.epilogue, product_scratch_.in(call.scratch), call.upcoming};
    // No integer stands for a NaN, and it must not vanish.
    if (met_nan) words.epilogue.scale = std::numeric_limits<float>::quiet_NaN();
    product_->run(words);
  }

 private:
  int zero() const { return zero_point_ + offset_; }
  int64_t channels() const { return shape_.groups * shape_.inputs; }

  bool encode_line(const LayerCall& call, const float* from, int64_t pixels, float* to, int thread) const {
    int64_t step = shape_.width().x;
    if (shape_.x_channel != 1) {
      float* line = line_.in(call.scratch, thread);
      micro_.copy_block({from, step, shape_.x_channel, pixels, channels(), line, channels()});
      from = line;
      step = channels();
    }
    const int64_t pixel_words = shape_.groups * words_;
    const auto encode = [&](int64_t pixel, int64_t rows, int64_t group, int64_t columns) {
      return kernel_.pack_input({{from + pixel * step + group * shape_.inputs, step},
                                 rows,
                                 columns,
                                 {to + pixel * pixel_words + group * words_, pixel_words},
                                 call.input_factors + group * shape_.inputs,
                                 zero_point_,
                                 offset_});
    };
    if (shape_.groups == 1 || shape_.inputs == words_ * kernel_.depth_alignment)
      return encode(0, pixels, 0, channels());
    bool met_nan = false;
    for (int64_t i = 0; i < pixels * shape_.groups; ++i)
      met_nan |= encode(i / shape_.groups, 1, i % shape_.groups, shape_.inputs);
    return met_nan;
  }

  ConvShape shape_;
  const MatrixKernel& kernel_;
  int zero_point_;
  /// What is added to a byte to bring it within the range of the kernel's input.
  int offset_;
  int64_t words_;
  PaddedInput input_;
  PanelWeights weights_;
  std::unique_ptr<Layer> product_;
  Area<> copy_;
  Area<std::byte> product_scratch_;
  Area<> line_;
};

}  // namespace

std::unique_ptr<Layer> plan_integer_convolution(const ConvShape& shape, Format format, int zero_point,
                                                const CpuContext& cpu) {
  return std::make_unique<IntegerConvolution>(shape, format, zero_point, cpu);
}

}  // namespace kiln::kernels
