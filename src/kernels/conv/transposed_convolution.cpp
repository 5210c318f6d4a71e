// Results that are one stride apart use the same taps, so a transposed convolution is a plain one for each phase.
#include <numeric>

#include "core/format.h"
#include "kernels/conv/padded_input.h"

namespace kiln::kernels {
namespace {

struct Phase {
  ConvShape shape;
  int64_t weight_offset = 0;
  int64_t result_offset = 0;
  int64_t input_offset = 0;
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

// One window that reads all that the phases do, so that a single padded copy serves them all.
ConvShape covering(ConvShape shape, const std::vector<Phase>& phases) {
  for (size_t index = 0; index < shape.axes.size(); ++index) {
    ConvAxis& whole = shape.axes[index];
    Range read{0, whole.input};
    for (const Phase& phase : phases) {
      const ConvAxis& axis = phase.shape.axes[index];
      if (phase.shape.inputs > 0) read = {std::min(read.begin, -axis.pad), std::max(read.end, axis.reach() - axis.pad)};
    }
    whole = {.input = whole.input, .output = read.size(), .pad = -read.begin, .x = whole.x};
  }
  return shape;
}

Phase reading(Phase phase, const ConvShape& whole, const ConvShape& copy) {
  phase.shape.x_batch = copy.x_batch;
  phase.shape.x_channel = copy.x_channel;
  for (size_t index = 0; index < copy.axes.size() && phase.shape.inputs > 0; ++index) {
    ConvAxis& axis = phase.shape.axes[index];
    axis.x = copy.axes[index].x;
    phase.input_offset += (whole.axes[index].pad - axis.pad) * axis.x;
    axis.input = axis.reach();
    axis.pad = 0;
  }
  return phase;
}

// Each phase has its own part of the packing, and of what is derived from it.
class TransposedConvolution : public Layer, public Packer {
 public:
  TransposedConvolution(const ConvShape& shape, LayerOptions options, const CpuContext& cpu)
      : Layer(cpu), prepacked_(options.prepacked) {
    options.only_one_row = false;
    int64_t most_scratch = 0;
    std::vector<Phase> phases = phases_of(shape);
    // Depthwise kernels need no padding.
    if (phases.size() > 1 && shape.groups == 1) {
      const ConvShape whole = covering(shape, phases);
      input_.emplace(whole, cpu);
      copy_ = scratch_.add(input_->floats());
      for (Phase& phase : phases) phase = reading(phase, whole, input_->shape());
    }
    for (const Phase& phase : phases) {
      parts_.push_back({plan_convolution(phase.shape, options, cpu), phase.weight_offset * kFloatBytes,
                        phase.input_offset, phase.result_offset, packed_bytes_, derived_bytes_});
      const Layer& layer = *parts_.back().layer;
      most_scratch = std::max(most_scratch, layer.scratch_bytes());
      if (!prepacked_) continue;
      packed_bytes_ += round_up(layer.packer()->packed_bytes(), kCacheLine);
      derived_bytes_ += round_up(layer.derived_bytes(), kCacheLine);
    }
    parts_scratch_ = scratch_.add<std::byte>(most_scratch);
  }

  std::string name() const override { return "transposed_" + parts_[0].layer->name(); }
  const Packer* packer() const override { return this; }
  int64_t packed_bytes() const override { return packed_bytes_; }
  int64_t derived_bytes() const override { return derived_bytes_; }

  std::string packing_name() const override {
    std::string text;
    for (const Part& part : parts_) text += message("{}: {};", part.plain, part.layer->packer()->packing_name());
    return text;
  }
  void pack(const std::byte* plain, std::byte* packed) const override {
    for (const Part& part : parts_) part.layer->packer()->pack(plain + part.plain, packed + part.packed);
  }

  // No two phases have a tap in common.
  int64_t exact_count() const override {
    int64_t count = 0;
    for (const Part& part : parts_) count += part.layer->packer()->exact_count();
    return count;
  }
  void unpack(const std::byte* packed, std::byte* plain) const override {
    for (const Part& part : parts_) part.layer->packer()->unpack(packed + part.packed, plain + part.plain);
  }

  std::string derived_name() const override {
    std::string text;
    for (const Part& part : parts_) text += message("{}: {};", part.derived, part.layer->derived_name());
    return text;
  }
  void derive(const std::byte* packed, std::byte* derived) const override {
    for (const Part& part : parts_) {
      if (part.layer->derived_bytes() > 0) part.layer->derive(packed + part.packed, derived + part.derived);
    }
  }

  void run(const LayerCall& call) const override {
    const float* x = input_ ? input_->prepare(call.x, copy_.in(call.scratch)) : call.x;
    for (const Part& part : parts_) {
      const Weights weights{call.weights.values + (prepacked_ ? part.packed : part.plain),
                            call.weights.derived + part.derived};
      part.layer->run({x + part.input, weights, call.y + part.result, shifted(call.epilogue, 0, part.result),
                       parts_scratch_.in(call.scratch)});
    }
  }

 private:
  // Its offsets are in bytes, but for the input's and the result's.
  struct Part {
    std::unique_ptr<Layer> layer;
    int64_t plain;
    int64_t input;
    int64_t result;
    int64_t packed;
    int64_t derived;
  };

  std::vector<Part> parts_;
  std::optional<PaddedInput> input_;
  Area<> copy_;
  Area<std::byte> parts_scratch_;
  bool prepacked_;
  int64_t packed_bytes_ = 0;
  int64_t derived_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Layer> plan_transposed_convolution(const ConvShape& shape, const LayerOptions& options,
                                                   const CpuContext& cpu) {
  return std::make_unique<TransposedConvolution>(shape, options, cpu);
}

}  // namespace kiln::kernels
