#pragma once

#include <set>

#include "export/common/emitter.h"
#include "formats/executorch/program.h"

namespace kiln::executorch {

using exporting::Slot;

/// Intermediate tensors go in the first arena, and state in the second, at the same place in every method.
constexpr int64_t kWorkArena = 1;
constexpr int64_t kStateArena = 2;
constexpr int64_t kAlignment = 64;

/// One edge operator: a call of a portable kernel, an XNNPACK node, or a piece of control flow.
struct Step {
  enum class Kind : uint8_t { Kernel, Xnnpack, Label, JumpUnless };

  Kind kind;
  std::string kernel;
  /// Over slots, not yet over a delegate's own values.
  xnn::Node node;
  /// All that the runtime hands to a kernel, its results included; a node's inputs; or a jump's condition.
  std::vector<Slot> arguments;
  std::vector<Slot> results;
  /// If a node rounds its first input as it runs, how many of its last axes share a scale.
  int rounded_axes = 0;
  int label = 0;
  /// It changes a value that exists already, or steers the method, so no step may move across it.
  bool is_fence = false;
  /// Steps that could go in any order go in the order of this.
  int64_t position = 0;
  std::shared_ptr<const Origin> origin;
};

/// Another shape for a tensor's memory. It is no step: the partition decides where it costs least.
struct View {
  Slot source;
  /// The shape, as a list of integers.
  Slot sizes;
  /// The shape as XNNPACK takes it, if it can.
  std::optional<Sizes> delegated_sizes;
};

struct EdgeMethod {
  std::vector<pte::Value> values;
  std::vector<Step> steps;
  std::map<Slot, View> views;
  /// Of XNNPACK's integer tensors. A view has its owner's.
  std::map<Slot, xnn::Quantization> quantizations;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  /// The tensors whose memory is the caller's.
  std::set<Slot> unplanned;

  const pte::TensorValue* tensor(Slot slot) const { return std::get_if<pte::TensorValue>(&values[slot]); }
  bool is_constant(Slot slot) const { return tensor(slot) && tensor(slot)->data.defined() && !tensor(slot)->place; }
  Slot owner_of(Slot slot) const { return views.contains(slot) ? views.at(slot).source : slot; }
  /// What a step needs, with each list replaced by its items.
  std::vector<Slot> reads_of(const Step& step) const;
};

std::string to_text(const EdgeMethod& method);

/// Throws Error unless each step is one that the runtime has, on values that exist by then.
void check(const EdgeMethod& method);

/// Orders the steps, and gathers XNNPACK's into as few delegates as their dependencies allow. Slots keep their numbers.
pte::Method partition(const EdgeMethod& method);

/// Gives a place to each tensor that needs one, and then drops the values that nothing names.
void plan_memory(pte::Method& method, const EdgeMethod& edge);

}  // namespace kiln::executorch
