// Results that are one stride apart use the same taps, so a transposed convolution is a plain one for each phase.
#include <numeric>

#include "kernels/convolution.h"

namespace kiln::kernels {
namespace {

struct Phase {
  ConvShape shape;
  int64_t weight_offset = 0;
  int64_t result_offset = 0;
};

// Narrows `phase` to the results at `first`, `first + stride`, ... along one axis.
Phase narrowed(Phase phase, size_t index, int64_t first) {
  ConvAxis& axis = phase.shape.axes[index];
  const ConvAxis whole = axis;
  const int64_t tap_step = whole.stride / std::gcd(whole.stride, whole.dilation);
  int64_t last = whole.taps - 1;
  while (last >= 0 && (first + whole.pad - last * whole.dilation) % whole.stride != 0) --last;
  axis = {.input = whole.input,
          .output = divide_up(whole.output - first, whole.stride),
          .taps = last < 0 ? 0 : last / tap_step + 1,
          .dilation = tap_step * whole.dilation / whole.stride,
          .pad = (last * whole.dilation - first - whole.pad) / whole.stride,
          .x = whole.x,
          .w = -tap_step * whole.w,
          .y = whole.y * whole.stride};
  phase.weight_offset += std::max<int64_t>(last, 0) * whole.w;
  phase.result_offset += first * whole.y;
  return phase;
}

// A phase that no tap reaches is an empty sum, which still takes the epilogue.
ConvShape without_taps(ConvShape shape) {
  shape.outputs *= shape.groups;
  shape.groups = 1;
  shape.inputs = 0;
  for (ConvAxis& axis : shape.axes) axis = {.input = axis.output, .output = axis.output, .y = axis.y};
  return shape;
}

std::vector<Phase> phases_of(const ConvShape& shape) {
  std::vector<Phase> phases{{shape}};
  for (size_t index = 0; index < shape.axes.size(); ++index) {
    std::vector<Phase> finer;
    for (const Phase& phase : phases) {
      for (int64_t first = 0; first < std::min(shape.axes[index].stride, shape.axes[index].output); ++first) {
        finer.push_back(narrowed(phase, index, first));
      }
    }
    phases = std::move(finer);
  }
  for (Phase& phase : phases) {
    if (std::ranges::count(phase.shape.axes, 0, &ConvAxis::taps) > 0) phase.shape = without_taps(phase.shape);
  }
  return phases;
}

class TransposedConvolution : public Layer {
 public:
  TransposedConvolution(const ConvShape& shape, const LayerOptions& options, const Machine& machine)
      : Layer(machine), phases_(phases_of(shape)), prepacked_(options.prepacked) {
    int64_t most_scratch = 0;
    for (const Phase& phase : phases_) {
      layers_.push_back(plan_convolution(phase.shape, options, machine));
      packed_starts_.push_back(packed_starts_.back() + round_up(layers_.back()->packed_floats(), kMaxLanes));
      most_scratch = std::max(most_scratch, layers_.back()->scratch_bytes());
    }
    scratch_.add<std::byte>(most_scratch);
  }

  std::string name() const override { return "transposed_" + layers_[0]->name(); }
  int64_t packed_floats() const override { return packed_starts_.back(); }

  std::string packing_name() const override {
    std::string text;
    for (const auto& layer : layers_) text += layer->packing_name() + ";";
    return text;
  }

  void pack(const float* weights, float* packed) const override {
    for (size_t i = 0; i < layers_.size(); ++i)
      layers_[i]->pack(weights + phases_[i].weight_offset, packed + packed_starts_[i]);
  }

  void run(const LayerCall& call) const override {
    for (size_t i = 0; i < layers_.size(); ++i) {
      const int64_t offset = phases_[i].result_offset;
      layers_[i]->run({call.x, call.weights + (prepacked_ ? packed_starts_[i] : phases_[i].weight_offset),
                       call.y + offset, shifted(call.epilogue, 0, offset), call.scratch});
    }
  }

 private:
  std::vector<Phase> phases_;
  std::vector<std::unique_ptr<Layer>> layers_;
  Sizes packed_starts_{0};
  bool prepacked_;
};

}  // namespace

std::unique_ptr<Layer> plan_transposed_convolution(const ConvShape& shape, const LayerOptions& options,
                                                   const Machine& machine) {
  return std::make_unique<TransposedConvolution>(shape, options, machine);
}

}  // namespace kiln::kernels
