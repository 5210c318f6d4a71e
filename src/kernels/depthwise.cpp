#include "core/format.h"
#include "kernels/convolution.h"

namespace kiln::kernels {
namespace {

// The row of the result with this number, counted across the batch.
DepthwiseRow row_at(const ConvShape& shape, const LayerCall& call, Pixels<const float> weights, int64_t index) {
  const ConvAxis& height = shape.height();
  const ConvAxis& width = shape.width();
  const int64_t image = index / height.output;
  const int64_t top = index % height.output * height.stride - height.pad;
  const auto taps_above = [&](int64_t row) {
    return std::min(height.taps, divide_up(std::max<int64_t>(row - top, 0), height.dilation));
  };
  const int64_t count = taps_above(height.input) - taps_above(0);
  const float* x = call.x + image * shape.x_batch;
  if (count > 0) {
    x += (top + taps_above(0) * height.dilation) * height.x;
    weights.first += taps_above(0) * weights.row_stride;
  }
  const int64_t offset = image * shape.y_batch + index % height.output * height.y;
  return {.x = {x, height.x * height.dilation, width.x},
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
          .channels = shape.groups,
          .epilogue = shifted(call.epilogue, 0, offset)};
}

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
      for (int64_t row = range.begin; row < range.end; ++row) micro_.depthwise_row(row_at(shape_, call, weights, row));
    });
  }

 private:
  int64_t tap_stride() const { return round_up(shape_.groups, kMaxLanes); }

  ConvShape shape_;
  bool in_place_;
  bool prepacked_;
  Area<> packing_;
};

// Each task sums over its own rows, and the tasks' sums are then added in order.
class DepthwiseWeightGradient : public Layer {
 public:
  DepthwiseWeightGradient(const ConvShape& shape, const Machine& machine)
      : Layer(machine),
        shape_(shape),
        rows_(shape.batch * shape.height().output),
        taps_(shape.height().taps * shape.width().taps),
        tap_stride_(round_up(shape.groups, kMaxLanes)),
        tasks_(std::clamp<int64_t>(rows_, 1, machine.threads())),
        sums_(scratch_.add(taps_ * tap_stride_, tasks_)) {}

  std::string name() const override {
    return message("depthwise_gradient_{}x{}", shape_.height().taps, shape_.width().taps);
  }

  void run(const LayerCall& call) const override {
    const LayerCall forward{.x = call.x, .y = const_cast<float*>(call.weights)};
    machine_.pool.run(tasks_, [&](int64_t task, int) {
      float* sums = sums_.in(call.scratch, task);
      std::fill_n(sums, taps_ * tap_stride_, 0.0F);
      const Range rows = share(rows_, tasks_, task);
      for (int64_t index = rows.begin; index < rows.end; ++index) {
        const DepthwiseRow row = row_at(shape_, forward, {sums, shape_.width().taps * tap_stride_, tap_stride_}, index);
        micro_.depthwise_gradient_row(row, {sums + (row.weights.first - sums), row.weights.row_stride, tap_stride_});
      }
    });
    float* total = sums_.in(call.scratch);
    for (int64_t task = 1; task < tasks_; ++task)
      micro_.finish_row(total, taps_ * tap_stride_, {.addend = sums_.in(call.scratch, task)});
    for (int64_t tap = 0; tap < taps_; ++tap) {
      micro_.finish_row(total + tap * tap_stride_, shape_.groups, shifted(call.epilogue, 0, tap * shape_.groups));
      std::copy_n(total + tap * tap_stride_, shape_.groups, call.y + tap * shape_.groups);
    }
  }

 private:
  ConvShape shape_;
  int64_t rows_;
  int64_t taps_;
  int64_t tap_stride_;
  int64_t tasks_;
  Area<> sums_;
};

}  // namespace

std::unique_ptr<Layer> plan_depthwise_weight_gradient(const ConvShape& shape, const Machine& machine) {
  return std::make_unique<DepthwiseWeightGradient>(shape, machine);
}

std::unique_ptr<Layer> plan_depthwise(const ConvShape& shape, const LayerOptions& options, const Machine& machine) {
  return std::make_unique<Depthwise>(shape, options, machine);
}

}  // namespace kiln::kernels
