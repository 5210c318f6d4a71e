#include "core/format.h"
#include "kernels/conv/convolution.h"
#include "kernels/conv/self_packing_layer.h"

namespace kiln::kernels {
namespace {

// The taps along an axis that reach the input from one result, and the input position of the first.
std::pair<Range, int64_t> taps_inside(const ConvAxis& axis, int64_t result) {
  const int64_t start = result * axis.stride - axis.pad;
  const auto taps_before = [&](int64_t position) {
    return std::min(axis.taps, divide_up(std::max<int64_t>(position - start, 0), axis.dilation));
  };
  return {{taps_before(0), taps_before(axis.input)}, start + taps_before(0) * axis.dilation};
}

int64_t rows_in(const ConvShape& shape) { return shape.batch * shape.axes[0].output * shape.height().output; }

// Calls `body(row)` for each plane of taps that one row of results has. Each adds to what the one before it stored.
template <class Body>
void each_tap_plane(const ConvShape& shape, const LayerCall& call, Pixels<const float> weights, int64_t plane_stride,
                    int64_t index, const Body& body) {
  if (shape.is_planar()) return body(depthwise_row_at(shape, call, weights, index));
  const ConvAxis& depth = shape.axes[0];
  const int64_t height = shape.height().output;
  const int64_t plane = index / height % depth.output;
  const auto [taps, position] = taps_inside(depth, plane);
  DepthwiseRow row = depthwise_row_at(shape, call, weights, index / height / depth.output * height + index % height);
  row.y += plane * depth.y;
  row.epilogue = shifted(row.epilogue, 0, plane * depth.y);
  if (taps.size() <= 0) return row.tap_rows = 0, body(row);
  row.x.first += position * depth.x;
  row.weights.first += taps.begin * plane_stride;
  for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
    row.epilogue.activation = tap + 1 == taps.end ? call.epilogue.activation : Activation::None;
    body(row);
    row.x.first += depth.dilation * depth.x;
    row.weights.first += plane_stride;
    row.epilogue.bias = nullptr;
    row.epilogue.addend = row.y;
  }
}

class Depthwise : public SelfPackingLayer {
 public:
  Depthwise(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu)
      : SelfPackingLayer(cpu),
        shape_(shape),
        in_place_(!options.prepacked && shape.w_group == 1),
        prepacked_(options.prepacked) {
    if (!prepacked_ && !in_place_) packing_ = scratch_.add(Depthwise::packed_floats());
  }

  std::string name() const override { return message("depthwise_{}x{}", shape_.height().taps, shape_.width().taps); }
  std::string packing_name() const override { return "taps of " + shape_.weights_text(); }
  int64_t packed_floats() const override { return shape_.taps() * tap_stride(); }

  void pack_floats(const float* weights, float* packed) const override {
    const ConvAxis& width = shape_.width();
    const ConvAxis& height = shape_.height();
    for (int64_t row = 0; row < shape_.axes[0].taps * height.taps; ++row) {
      micro_.copy_block({weights + row / height.taps * shape_.axes[0].w + row % height.taps * height.w, width.w,
                         shape_.w_group, width.taps, shape_.groups, packed + row * width.taps * tap_stride(),
                         tap_stride()});
    }
  }

  void run(const LayerCall& call) const override {
    const ConvAxis& height = shape_.height();
    const ConvAxis& width = shape_.width();
    Pixels<const float> weights{call.weights.floats(), width.taps * tap_stride(), tap_stride()};
    if (in_place_) {
      weights = {call.weights.floats(), height.w, width.w};
    } else if (!prepacked_) {
      pack_floats(call.weights.floats(), packing_.in(call.scratch));
      weights.first = packing_.in(call.scratch);
    }
    const int64_t plane_stride = in_place_ ? shape_.axes[0].w : height.taps * weights.row_stride;
    const int64_t rows = rows_in(shape_);
    const double cycles = static_cast<double>(rows * width.output * packed_floats()) / micro_.lanes;
    cpu_.split(rows, cycles, [&](Range range, int) {
      for (int64_t row = range.begin; row < range.end; ++row)
        each_tap_plane(shape_, call, weights, plane_stride, row, micro_.depthwise_row);
    });
  }

 private:
  int64_t tap_stride() const { return round_up(shape_.groups, kMaxLanes); }

  ConvShape shape_;
  bool in_place_;
  bool prepacked_;
  Area<> packing_;
};

// Each task has its own sums, whose rounding grows with their length. They are then added in order.
constexpr int64_t kMaxTaskPixels = 8192;

class DepthwiseWeightGradient : public Layer {
 public:
  DepthwiseWeightGradient(const ConvShape& shape, const CpuContext& cpu)
      : Layer(cpu),
        shape_(shape),
        rows_(rows_in(shape)),
        taps_(shape.taps()),
        tap_stride_(round_up(shape.groups, kMaxLanes)),
        tasks_(
            std::clamp<int64_t>(rows_, 1, round_up(rows_ * shape.width().output / kMaxTaskPixels + 1, cpu.threads()))),
        sums_(scratch_.add(taps_ * tap_stride_, tasks_)) {}

  std::string name() const override {
    return message("depthwise_gradient_{}x{}", shape_.height().taps, shape_.width().taps);
  }

  void run(const LayerCall& call) const override {
    const LayerCall forward{.x = call.x, .y = const_cast<float*>(call.weights.floats())};
    cpu_.pool.run(tasks_, [&](int64_t task, int) {
      float* sums = sums_.in(call.scratch, task);
      std::fill_n(sums, taps_ * tap_stride_, 0.0F);
      const Range rows = share(rows_, tasks_, task);
      const Pixels<const float> taps{sums, shape_.width().taps * tap_stride_, tap_stride_};
      for (int64_t index = rows.begin; index < rows.end; ++index) {
        each_tap_plane(
            shape_, forward, taps, shape_.height().taps * taps.row_stride, index, [&](const DepthwiseRow& row) {
              micro_.depthwise_gradient_row(row, {sums + (row.weights.first - sums), taps.row_stride, tap_stride_});
            });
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

DepthwiseRow depthwise_row_at(const ConvShape& shape, const LayerCall& call, Pixels<const float> weights,
                              int64_t index) {
  const ConvAxis& height = shape.height();
  const ConvAxis& width = shape.width();
  const int64_t image = index / height.output;
  const auto [taps, line] = taps_inside(height, index % height.output);
  const float* x = call.x + image * shape.x_batch;
  if (taps.size() > 0) {
    x += line * height.x;
    weights.first += taps.begin * weights.row_stride;
  }
  const int64_t offset = image * shape.y_batch + index % height.output * height.y;
  return {.x = {x, height.x * height.dilation, width.x},
          .weights = weights,
          .tap_rows = taps.size(),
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

std::unique_ptr<Layer> plan_depthwise_weight_gradient(const ConvShape& shape, const CpuContext& cpu) {
  return std::make_unique<DepthwiseWeightGradient>(shape, cpu);
}

std::unique_ptr<Layer> plan_depthwise(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu) {
  return std::make_unique<Depthwise>(shape, options, cpu);
}

}  // namespace kiln::kernels
