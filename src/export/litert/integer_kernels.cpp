// The translator writes every operator in float32, between DEQUANTIZE and QUANTIZE where the graph rounds. This pass
// puts an int8 kernel in place of each such group, where LiteRT has one that gives the same result.
#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "core/elements.h"
#include "export/litert/document.h"

namespace kiln::litert {
namespace {

// XNNPACK's limits, which are within those of LiteRT's own kernels.
bool is_within(double ratio, double least) { return ratio >= least && ratio < 0x1p8; }

class Fuser {
 public:
  explicit Fuser(Body& body) : body_(body), readers_(body.tensors.size()), replacements_(body.tensors.size(), kAbsent) {
    for (const Slot output : body.outputs) ++readers_[output];
    for (const Step& step : body.steps) {
      for (const Slot input : step.inputs) {
        if (input != kAbsent) ++readers_[input];
      }
      if (step.kernel == Kernel::Quantize) rounded_[step.inputs[0]] = step.outputs[0];
    }
  }

  void run() {
    for (Step& step : std::exchange(body_.steps, {})) {
      for (Slot& input : step.inputs) {
        if (input != kAbsent && replacements_[input] != kAbsent) input = replacements_[input];
      }
      if (step.kernel == Kernel::Dequantize && tensor(step.inputs[0]).element == wire::Element::Int8)
        bytes_[step.outputs[0]] = step.inputs[0];
      if (step.kernel == Kernel::Quantize && (fused_.contains(step.outputs[0]) || changes_nothing(step))) continue;
      if (move_bytes(step) || fuse(step)) continue;
      body_.steps.push_back(std::move(step));
    }
  }

 private:
  TensorEntry& tensor(Slot slot) { return body_.tensors[slot]; }
  double scale_of(Slot bytes) { return tensor(bytes).quantization.scales[0]; }

  Slot add(TensorEntry entry) {
    body_.tensors.push_back(std::move(entry));
    return static_cast<Slot>(body_.tensors.size()) - 1;
  }

  // The activation that a float tensor was dequantised from.
  std::optional<Slot> bytes_of(Slot slot) {
    const auto found = bytes_.find(slot);
    return found == bytes_.end() || tensor(found->second).value.defined() ? std::nullopt : std::optional(found->second);
  }

  bool changes_nothing(const Step& quantize) {
    const std::optional<Slot> bytes = bytes_of(quantize.inputs[0]);
    if (!bytes || tensor(*bytes).quantization != tensor(quantize.outputs[0]).quantization) return false;
    replacements_[quantize.outputs[0]] = *bytes;
    return true;
  }

  // A kernel that only moves or chooses elements keeps their rounding.
  bool move_bytes(Step step) {
    using enum Kernel;
    constexpr Kernel kMoves[] = {Reshape,  Transpose, Slice,   StridedSlice, Concat,
                                 PadZeros, Pad,       MaxPool, ResizeNearest};
    const std::optional<Slot> first =
        std::ranges::count(kMoves, step.kernel) > 0 ? bytes_of(step.inputs[0]) : std::nullopt;
    if (!first) return false;
    const Quantization rounding = tensor(*first).quantization;
    for (Slot& input : std::span(step.inputs).first(step.kernel == Concat ? step.inputs.size() : 1)) {
      const std::optional<Slot> bytes = bytes_of(input);
      if (!bytes || tensor(*bytes).quantization != rounding) return false;
      input = *bytes;
    }
    if (step.kernel == Pad && !round_filler(step.inputs[2], rounding)) return false;
    const Slot result = step.outputs[0];
    TensorEntry entry = tensor(result);
    entry.element = wire::Element::Int8;
    entry.quantization = rounding;
    step.outputs[0] = bytes_[result] = add(std::move(entry));
    body_.steps.push_back(step);
    body_.steps.push_back({Dequantize, step.outputs, {result}, {}});
    return true;
  }

  bool round_filler(Slot& filler, const Quantization& rounding) {
    TensorEntry entry = tensor(filler);
    if (!entry.value.defined()) return false;
    const float steps = std::round(*entry.value.data<float>() / rounding.scales[0]);
    const float number = steps + static_cast<float>(rounding.zero_point);
    if (steps * rounding.scales[0] != *entry.value.data<float>() || number < INT8_MIN || number > INT8_MAX)
      return false;
    entry.element = wire::Element::Int8;
    entry.value = tensor_of<float>(DType::Int8, {}, {number});
    entry.quantization = rounding;
    filler = add(std::move(entry));
    return true;
  }

  bool fuse(Step step) {
    if (step.inputs.empty() || step.outputs.size() != 1 || readers_[step.outputs[0]] != 1) return false;
    const auto result = rounded_.find(step.outputs[0]);
    const std::optional<Slot> data = bytes_of(step.inputs[0]);
    if (result == rounded_.end() || !data) return false;
    step.inputs[0] = *data;
    step.outputs[0] = result->second;
    if (!has_kernel(step)) return false;
    fused_.insert(step.outputs[0]);
    body_.steps.push_back(std::move(step));
    return true;
  }

  // The step has its first input and its result in bytes, and gets its other inputs so too.
  bool has_kernel(Step& step) {
    const Quantization output = tensor(step.outputs[0]).quantization;
    const double ratio = scale_of(step.inputs[0]) / scale_of(step.outputs[0]);
    switch (step.kernel) {
      case Kernel::Conv:
      case Kernel::DepthwiseConv:
      case Kernel::FullyConnected: return take_integer_weights(step, ratio);
      case Kernel::Add:
      case Kernel::Sub:
      case Kernel::Mul: {
        const std::optional<Slot> other = bytes_of(step.inputs[1]);
        if (!other) return false;
        step.inputs[1] = *other;
        if (step.kernel == Kernel::Mul) return is_within(ratio * scale_of(*other), 0x1p-16);
        return is_within(ratio, 0x1p-10) && is_within(scale_of(*other) / output.scales[0], 0x1p-10);
      }
      case Kernel::Mean:
      case Kernel::Relu:
      case Kernel::Relu6:
      case Kernel::HardSwish:
      case Kernel::Gelu: return is_within(ratio, 0x1p-8);
      case Kernel::AveragePool: return output == tensor(step.inputs[0]).quantization;
      case Kernel::Sigmoid: return output == Quantization{{0x1p-8F}, INT8_MIN};
      case Kernel::Tanh: return output == Quantization{{0x1p-7F}, 0};
      default: return false;
    }
  }

  bool take_integer_weights(Step& step, double ratio) {
    if (const auto found = bytes_.find(step.inputs[1]); found != bytes_.end()) step.inputs[1] = found->second;
    const TensorEntry& weights = tensor(step.inputs[1]);
    if (weights.element != wire::Element::Int8 || !weights.value.defined()) return false;
    std::vector<float> scales = weights.quantization.scales;
    if (std::ssize(scales) != tensor(step.outputs[0]).shape.back() || !is_within(std::ranges::max(scales) * ratio, 0))
      return false;
    if (step.inputs[2] == kAbsent) return true;
    TensorEntry bias = tensor(step.inputs[2]);
    std::vector<double> steps = elements_of<double>(bias.value);
    for (size_t i = 0; i < steps.size(); ++i) {
      scales[i] = static_cast<float>(scales[i] * scale_of(step.inputs[0]));
      steps[i] = std::round(steps[i] / scales[i]);
      // The sum of the products needs room too.
      if (!std::isnormal(scales[i]) || !(std::fabs(steps[i]) < 0x1.8p30)) return false;
    }
    bias.element = wire::Element::Int32;
    bias.value = tensor_of(DType::Int32, bias.shape, steps);
    bias.quantization = {scales};
    step.inputs[2] = add(std::move(bias));
    return true;
  }

  Body& body_;
  // These two cover the translator's tensors, which are all that its steps name.
  std::vector<int> readers_;
  std::vector<Slot> replacements_;
  /// For a float tensor: the int8 one that it comes from, and one that is made of it.
  std::map<Slot, Slot> bytes_;
  std::map<Slot, Slot> rounded_;
  std::set<Slot> fused_;
};

// Drops the conversions that nothing reads any longer, and the tensors that no step names.
void compact(Body& body) {
  std::vector<bool> is_used(body.tensors.size());
  const auto each_slot = [](std::initializer_list<std::vector<Slot>*> lists, const auto& visit) {
    for (std::vector<Slot>* slots : lists) {
      for (Slot& slot : *slots) {
        if (slot != kAbsent) visit(slot);
      }
    }
  };
  const auto use = [&](Slot slot) {
    is_used[slot] = true;
    if (const Slot scales = body.tensors[slot].quantization.block_scales; scales != kAbsent) is_used[scales] = true;
  };
  each_slot({&body.inputs, &body.outputs}, use);
  std::vector<Step> steps;
  for (auto step = body.steps.rbegin(); step != body.steps.rend(); ++step) {
    if (step->kernel == Kernel::Dequantize && !is_used[step->outputs[0]]) continue;
    each_slot({&step->inputs, &step->outputs}, use);
    steps.push_back(std::move(*step));
  }
  body.steps.assign(steps.rbegin(), steps.rend());

  std::vector<Slot> places;
  for (TensorEntry& tensor : std::exchange(body.tensors, {})) {
    places.push_back(static_cast<Slot>(body.tensors.size()));
    if (is_used[places.size() - 1]) body.tensors.push_back(std::move(tensor));
  }
  const auto renumber = [&](Slot& slot) { slot = places[slot]; };
  each_slot({&body.inputs, &body.outputs}, renumber);
  for (Step& step : body.steps) each_slot({&step.inputs, &step.outputs}, renumber);
  for (TensorEntry& tensor : body.tensors) {
    if (tensor.quantization.block_scales != kAbsent) renumber(tensor.quantization.block_scales);
  }
}

}  // namespace

void use_integer_kernels(Body& body) {
  Fuser(body).run();
  compact(body);
}

}  // namespace kiln::litert
