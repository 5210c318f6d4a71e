// The input is rounded to 8 bits on its way into the padded copy; from there the layer is an ordinary contraction, over
// words.
#include <atomic>
#include <limits>

#include "core/format.h"
#include "kernels/padded_input.h"

namespace kiln::kernels {
namespace {

class IntegerConvolution : public Layer {
 public:
  IntegerConvolution(const ConvShape& shape, int least, const Machine& machine)
      : Layer(machine),
        shape_(shape),
        least_(least),
        offset_(offset_for(micro_.integer_input, least)),
        words_(divide_up(shape.inputs, per_word(micro_.integer_input))),
        input_(shape, words_, machine),
        product_(plan_integer_gemm(as_contraction(in_words()), machine)),
        copy_(scratch_.add(input_.floats())),
        product_scratch_(scratch_.add<std::byte>(product_->scratch_bytes())) {
    if (shape.x_channel != 1) line_ = scratch_.add(shape.width().input * channels(), machine.threads());
  }

  std::string name() const override { return "int8_" + product_->name(); }
  std::string packing_name() const override { return message("integer {}", product_->packing_name()); }
  int64_t packed_floats() const override { return starts_size() + product_->packed_floats(); }

  // The sums start at minus what the inputs' offset will add to them.
  void pack(const float* weights, float* packed) const override {
    const Element element = micro_.integer_input == Element::Int16 ? Element::Int16 : Element::Int8;
    std::vector<float> rows(shape_.inputs * padded_outputs());
    std::vector<float> words(shape_.groups * shape_.taps() * words_ * padded_outputs());
    std::vector<float> totals(starts_size());
    const Walk taps({{shape_.axes[0].taps, shape_.axes[0].w},
                     {shape_.height().taps, shape_.height().w},
                     {shape_.width().taps, shape_.width().w}},
                    &Axis::a);
    for (int64_t i = 0; i < shape_.groups * taps.count(); ++i) {
      const int64_t group = i / taps.count();
      micro_.copy_block({weights + group * shape_.w_group + taps.offset(i % taps.count()), shape_.w_input,
                         shape_.w_output, shape_.inputs, shape_.outputs, rows.data(), padded_outputs(), true});
      micro_.add_up_rows({rows.data(), padded_outputs()}, shape_.inputs, shape_.outputs,
                         totals.data() + group * shape_.outputs);
      micro_.interleave_rows(rows.data(), shape_.inputs, padded_outputs(), element,
                             words.data() + i * words_ * padded_outputs());
    }
    std::ranges::transform(totals, reinterpret_cast<int32_t*>(packed),
                           [&](float total) { return static_cast<int32_t>(-offset_ * static_cast<int64_t>(total)); });
    product_->pack(words.data(), packed + starts_size());
  }

  Prefetch first_weights(const float* packed, int slot) const override {
    return product_->first_weights(packed + starts_size(), slot);
  }

  void run(const LayerCall& call) const override {
    std::atomic<bool> met_nan = false;
    float* copy = copy_.in(call.scratch);
    input_.fill(call.x, copy, offset_, [&](const float* from, int64_t pixels, float* to, int slot) {
      if (encode_line(call, from, pixels, to, slot)) met_nan = true;
    });
    LayerCall words{copy,          call.weights + starts_size(),      call.y,
                    call.epilogue, product_scratch_.in(call.scratch), call.upcoming};
    words.starts = reinterpret_cast<const int32_t*>(call.weights);
    // No integer stands for a NaN, and it must not vanish.
    if (met_nan) words.epilogue.scale = std::numeric_limits<float>::quiet_NaN();
    product_->run(words);
  }

 private:
  static int offset_for(Element element, int least) {
    if (element == Element::Int16) return 0;
    return element == Element::UInt8 ? -least : -least - 128;
  }

  int64_t channels() const { return shape_.groups * shape_.inputs; }
  int64_t padded_outputs() const { return round_up(shape_.outputs, kMaxLanes); }
  int64_t starts_size() const { return round_up(shape_.groups * shape_.outputs, kMaxLanes) + kMaxLanes; }

  // The convolution over the copy, with its weights as dense [group, taps..., words, outputs].
  ConvShape in_words() const {
    ConvShape shape = input_.shape();
    shape.w_output = 1;
    shape.w_input = padded_outputs();
    shape.w_group = words_ * padded_outputs();
    for (size_t i = shape.axes.size(); i-- > 0; shape.w_group *= shape.axes[i].taps) shape.axes[i].w = shape.w_group;
    return shape;
  }

  bool encode_line(const LayerCall& call, const float* from, int64_t pixels, float* to, int slot) const {
    int64_t step = shape_.width().x;
    if (shape_.x_channel != 1) {
      float* line = line_.in(call.scratch, slot);
      micro_.copy_block({from, step, shape_.x_channel, pixels, channels(), line, channels()});
      from = line;
      step = channels();
    }
    const int64_t pixel_words = shape_.groups * words_;
    const auto encode = [&](int64_t pixel, int64_t rows, int64_t group, int64_t columns) {
      return micro_.encode_rows({{from + pixel * step + group * shape_.inputs, step},
                                 rows,
                                 columns,
                                 {to + pixel * pixel_words + group * words_, pixel_words},
                                 micro_.integer_input,
                                 call.input_factors + group * shape_.inputs,
                                 least_,
                                 offset_});
    };
    if (shape_.groups == 1 || shape_.inputs % per_word(micro_.integer_input) == 0)
      return encode(0, pixels, 0, channels());
    bool met_nan = false;
    for (int64_t i = 0; i < pixels * shape_.groups; ++i)
      met_nan |= encode(i / shape_.groups, 1, i % shape_.groups, shape_.inputs);
    return met_nan;
  }

  ConvShape shape_;
  int least_;
  /// What is added to an input to bring it within the range of its type.
  int offset_;
  int64_t words_;
  PaddedInput input_;
  std::unique_ptr<Layer> product_;
  Area<> copy_;
  Area<std::byte> product_scratch_;
  Area<> line_;
};

}  // namespace

std::unique_ptr<Layer> plan_integer_convolution(const ConvShape& shape, int least, const Machine& machine) {
  return std::make_unique<IntegerConvolution>(shape, least, machine);
}

}  // namespace kiln::kernels
