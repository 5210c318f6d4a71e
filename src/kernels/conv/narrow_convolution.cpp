// The input is rounded on its way into a copy with its channels last. From there the layer is an ordinary one, over
// words.
#include <atomic>
#include <cmath>

#include "kernels/conv/layer_over_copy.h"
#include "kernels/conv/padded_input.h"

namespace kiln::kernels {
namespace {

// A layer that reads each pixel of the same input once, and so pads nothing.
ConvShape without_window(ConvShape shape) {
  for (ConvAxis& axis : shape.axes) axis = {.input = axis.input, .output = axis.input, .x = axis.x};
  return shape;
}

// The same layer, over a copy of its input that is laid out as `copy` says.
ConvShape reading(ConvShape shape, const ConvShape& copy) {
  for (size_t i = 0; i < shape.axes.size(); ++i) shape.axes[i].x = copy.axes[i].x;
  shape.inputs = copy.inputs;
  shape.x_batch = copy.x_batch;
  shape.x_channel = 1;
  return shape;
}

// The weights' loops, in the order of the copy's.
Contraction weights_of(ConvShape shape) {
  shape.x_channel = 1;
  return as_contraction(shape);
}

// No integer stands for a NaN, and it must not vanish. So the results that read one are overwritten afterwards.
void spread_nans(const ConvShape& shape, const LayerCall& call) {
  const Contraction loops = as_contraction(shape);
  const Walk results(loops.rows, &Axis::c);
  // Calls `body(offset)` for each input pixel that one result reads.
  const auto each_tap = [&](int64_t pixel, const auto& body) {
    for (int64_t tap = 0; tap < shape.taps(); ++tap) {
      int64_t offset = 0;
      int64_t rest = pixel;
      bool is_inside = true;
      for (int64_t i = std::ssize(shape.axes) - 1, taps = tap; i >= 0; --i) {
        const ConvAxis& axis = shape.axes[i];
        const int64_t at = rest % axis.output * axis.stride + taps % axis.taps * axis.dilation - axis.pad;
        is_inside &= at >= 0 && at < axis.input;
        offset += at * axis.x;
        rest /= axis.output;
        taps /= axis.taps;
      }
      if (is_inside) body(offset + rest * shape.x_batch);
    }
  };
  for (int64_t pixel = 0; pixel < results.count(); ++pixel) {
    each_tap(pixel, [&](int64_t offset) {
      for (int64_t channel = 0; channel < shape.groups * shape.inputs; ++channel) {
        if (!std::isnan(call.x[offset + channel * shape.x_channel] * call.input_factors[channel])) continue;
        const int64_t group = channel / shape.inputs;
        std::fill_n(call.y + results.offset(pixel) + group * shape.outputs, shape.outputs, NAN);
        channel = (group + 1) * shape.inputs - 1;
      }
    });
  }
}

class NarrowConvolution : public LayerOverCopy {
 public:
  NarrowConvolution(const ConvShape& shape, const ConvAlgorithm& algorithm, const LayerOptions& options,
                    const CpuContext& cpu)
      : LayerOverCopy(cpu),
        kernel_(*algorithm.kernel),
        zero_point_(options.input_zero_point.value_or(0)),
        shape_(shape),
        // Where floats are faster, the rounded numbers stay floats.
        stays_float_(options.input_zero_point && !takes_integers()),
        per_word_(stays_float_ ? 1 : kernel_.depth_alignment),
        words_(takes_integers() ? round_up(shape.inputs, info(options.weights.format).per_word()) / per_word_
                                : words_of_floats(shape, options)),
        input_(stays_float_ || algorithm.winograd != nullptr ? without_window(shape_) : shape_, words_, cpu) {
    set_inner(plan_inner(algorithm, options), input_.floats());
    if (shape.x_channel != 1) line_ = scratch_.add(shape.width().input * channels(), cpu.threads());
  }

  std::string name() const override {
    return takes_integers() || stays_float_ ? inner().name() : LayerOverCopy::name();
  }

  void run(const LayerCall& call) const override {
    // What is added to a byte to bring it within the range of the kernel's input.
    const int offset = info(kernel_.input).bits == 8 ? info(kernel_.input).min : -zero_point_;
    std::atomic<bool> met_nan = false;
    float* copy = copy_in(call);
    input_.fill(call.x, copy, zero_point_ + offset, [&](const float* from, int64_t pixels, float* to, int thread) {
      if (has_planes_for_a_word()
              ? micro_.quantize_planes(
                    {{from, shape_.x_channel}, pixels, channels(), {to, 1}, call.input_factors, zero_point_, offset})
              : encode_line(call, pixels_at(call, from, pixels, thread), pixels, to, offset)) {
        met_nan = true;
      }
    });
    run_inner(call, copy, zero_point_ + offset);
    if (met_nan) spread_nans(shape_, call);
  }

 private:
  bool takes_integers() const { return info(kernel_.input).is_integer(); }
  int64_t channels() const { return shape_.groups * shape_.inputs; }

  bool has_planes_for_a_word() const {
    return per_word_ == 4 && shape_.groups * words_ == 1 && shape_.x_channel != 1 && shape_.width().x == 1;
  }

  // Narrow weights have each tap's padded to a whole word of their own.
  int64_t words_of_floats(const ConvShape& shape, const LayerOptions& options) const {
    if (stays_float_) return shape.inputs;
    return round_up(shape.inputs,
                    std::max<int64_t>(per_word_, options.prepacked ? info(options.weights.format).per_word() : 1)) /
           per_word_;
  }

  std::unique_ptr<Layer> plan_inner(const ConvAlgorithm& algorithm, LayerOptions options) const {
    if (stays_float_) {
      options.input_zero_point.reset();
      options.products = Format::BFloat16;  // which holds every byte
      return plan_convolution(reading(shape_, input_.shape()), options, cpu_);
    }
    if (algorithm.winograd != nullptr) return plan_winograd(reading(shape_, input_.shape()), algorithm, options, cpu_);
    return plan_gemm_of_words(as_contraction(input_.shape()), weights_of(shape_), kernel_, options, cpu_);
  }

  Rows<const float> pixels_at(const LayerCall& call, const float* from, int64_t pixels, int thread) const {
    if (shape_.x_channel == 1) return {from, shape_.width().x};
    float* line = line_.in(call.scratch, thread);
    micro_.copy_block({from, shape_.width().x, shape_.x_channel, pixels, channels(), line, channels()});
    return {line, channels()};
  }

  bool encode_line(const LayerCall& call, Rows<const float> from, int64_t pixels, float* to, int offset) const {
    const int64_t pixel_words = shape_.groups * words_;
    const auto encode = [&](int64_t pixel, int64_t rows, int64_t group, int64_t columns) {
      return (stays_float_ ? micro_.round_rows : kernel_.pack_input)(
          {{from.first + pixel * from.stride + group * shape_.inputs, from.stride},
           rows,
           columns,
           {to + pixel * pixel_words + group * words_, pixel_words},
           call.input_factors + (call.input_factors != nullptr ? group * shape_.inputs : 0),
           zero_point_,
           offset});
    };
    // A float that only pads a word must be finite, though its weight is zero.
    if (!takes_integers() && words_ * per_word_ > shape_.inputs + 1) std::fill_n(to, pixels * pixel_words, 0.0F);
    if (shape_.groups == 1 || shape_.inputs == words_ * per_word_) return encode(0, pixels, 0, channels());
    bool met_nan = false;
    for (int64_t i = 0; i < pixels * shape_.groups; ++i)
      met_nan |= encode(i / shape_.groups, 1, i % shape_.groups, shape_.inputs);
    return met_nan;
  }

  const MatrixKernel& kernel_;
  int zero_point_;
  ConvShape shape_;
  bool stays_float_;
  int64_t per_word_;
  /// Of one group in one pixel.
  int64_t words_;
  PaddedInput input_;
  Area<> line_;
};

}  // namespace

std::unique_ptr<Layer> plan_narrow_convolution(const ConvShape& shape, const ConvAlgorithm& algorithm,
                                               const LayerOptions& options, const CpuContext& cpu) {
  return std::make_unique<NarrowConvolution>(shape, algorithm, options, cpu);
}

}  // namespace kiln::kernels
