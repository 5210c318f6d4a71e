#include "core/format.h"
#include "kernels/convolution.h"

namespace kiln::kernels {
namespace {

class Depthwise : public Layer {
 public:
  Depthwise(const ConvShape& shape, const LayerOptions& options, const Machine& machine)
      : Layer(machine),
        shape_(shape),
        in_place_(!options.prepacked && shape.w_group == 1),
        prepacked_(options.prepacked) {
    if (!prepacked_ && !in_place_) packing_ = scratch_.add(Depthwise::packed_floats());
  }

  std::string name() const override { return message("depthwise_{}x{}", shape_.height().taps, shape_.width().taps); }
  std::string packing_name() const override { return "taps"; }
  int64_t packed_floats() const override { return shape_.height().taps * shape_.width().taps * tap_stride(); }

  void pack(const float* weights, float* packed) const override {
    const ConvAxis& width = shape_.width();
    for (int64_t row = 0; row < shape_.height().taps; ++row) {
      micro_.copy_block({weights + row * shape_.height().w, width.w, shape_.w_group, width.taps, shape_.groups,
                         packed + row * width.taps * tap_stride(), tap_stride()});
    }
  }

  void run(const LayerCall& call) const override {
    const ConvAxis& height = shape_.height();
    const ConvAxis& width = shape_.width();
    Pixels<const float> weights{call.weights, width.taps * tap_stride(), tap_stride()};
    if (in_place_) {
      weights = {call.weights, height.w, width.w};
    } else if (!prepacked_) {
      pack(call.weights, packing_.in(call.scratch));
      weights.first = packing_.in(call.scratch);
    }
    const int64_t rows = shape_.batch * height.output;
    const double cycles = static_cast<double>(rows * width.output * packed_floats()) / micro_.lanes;
    machine_.split(rows, cycles, [&](Range range, int) {
      for (int64_t row = range.begin; row < range.end; ++row) convolve_row(call, weights, row);
    });
  }

 private:
  int64_t tap_stride() const { return round_up(shape_.groups, kMaxLanes); }

  void convolve_row(const LayerCall& call, Pixels<const float> weights, int64_t index) const {
    const ConvAxis& height = shape_.height();
    const ConvAxis& width = shape_.width();
    const int64_t image = index / height.output;
    const int64_t top = index % height.output * height.stride - height.pad;
    const auto taps_above = [&](int64_t row) {
      return std::min(height.taps, divide_up(std::max<int64_t>(row - top, 0), height.dilation));
    };
    const int64_t count = taps_above(height.input) - taps_above(0);
    const float* x = call.x + image * shape_.x_batch;
    if (count > 0) {
      x += (top + taps_above(0) * height.dilation) * height.x;
      weights.first += taps_above(0) * weights.row_stride;
    }
    const int64_t offset = image * shape_.y_batch + index % height.output * height.y;
    micro_.depthwise_row({.x = {x, height.x * height.dilation, width.x},
                          .weights = weights,
                          .tap_rows = count,
                          .tap_columns = width.taps,
                          .width = width.input,
                          .stride = width.stride,
                          .dilation = width.dilation,
                          .pad = width.pad,
                          .y = call.y + offset,
                          .y_stride = width.y,
                          .y_width = width.output,
                          .channels = shape_.groups,
                          .epilogue = shifted(call.epilogue, 0, offset)});
  }

  ConvShape shape_;
  bool in_place_;
  bool prepacked_;
  Area<> packing_;
};

}  // namespace

std::unique_ptr<Layer> plan_depthwise(const ConvShape& shape, const LayerOptions& options, const Machine& machine) {
  return std::make_unique<Depthwise>(shape, options, machine);
}

}  // namespace kiln::kernels
