#pragma once

#include "export/executorch/edge.h"
#include "export/executorch/executorch.h"
#include "export/executorch/lowering.h"

namespace kiln::executorch {

/// Where each piece of state lies in its arena.
struct StateLayout {
  std::map<std::string, int64_t> offsets;
  /// The state that several methods use. Loading a method would reset it, so the first method to run fills it instead,
  /// and leaves a mark at the arena's start.
  std::set<std::string> shared;
  int64_t bytes = 0;
};

/// Turns one lowered method into edge operators.
class Translator final : public exporting::Emitter {
 public:
  Translator(const State& state, const StateLayout& layout, Lowering lowering, Refusals& refusals)
      : Emitter(lowering_rule(lowering), refusals), state_(state), layout_(layout), lowering_(lowering) {}

  EdgeMethod translate(const Method& method, const Options& options);

 private:
  // translator.cpp: values, steps, and the method's frame.
  Slot emit(Value x) override;
  Slot emit_constant(const Tensor& value) override;
  Slot add(pte::Value value);
  Slot integer(int64_t number);
  Slot integers(const Shape& shape);
  Slot whole(const Dim& number) { return number.is_constant() ? integer(number.constant()) : size(number); }
  Slot none() { return add(std::monostate()); }
  Slot tensor(const Type& type);
  Slot view(Slot source, const Type& type);
  Step& add_step(Step step);
  Slot call(std::string_view kernel, std::vector<Slot> arguments, const Type& result);
  Slot copy_of(Slot source);
  void overwrite(Slot target, Slot source);
  /// Stores each (target, source), as if all at once.
  void overwrite_all(std::vector<std::pair<Slot, Slot>> stores);
  Slot state_slot(const std::string& name);
  std::optional<Slot> put_in_place(Value x);
  void fill_shared_state();
  void refuse_if_empty(const Shape& shape);
  Slot as_output(Slot slot, const Options& options, const std::set<Slot>& changed);

  // sizes.cpp: sizes as the runtime's own numbers, and checks.
  Slot emit_extent(Slot input, int axis) override;
  std::vector<Slot> emit_sizes(Graph graph, std::span<const Slot> inputs) override;
  Slot size_as_tensor(Slot size) override;
  Slot tensor_as_size(Slot tensor) override;
  Slot number(std::string_view kernel, std::vector<Slot> arguments, DType dtype);
  Slot arithmetic(const Node& node, DType from, const std::vector<Slot>& operands);
  Slot require_zero(Slot index);

  // loops.cpp
  std::vector<Slot> emit_loop(Value x) override;
  void label(int label);
  void jump_unless(Slot condition, int label);

  // portable.cpp
  Slot portable(Value x);
  Slot portable_sum(Value x);
  Slot portable_pad(Value x);
  Slot portable_convolution(Value x);
  Slot portable_sort(Value x);
  Slot index_list(Slot indices, int64_t axis);
  /// A pointwise node's operands, without the broadcasts that its kernel does by itself.
  static std::vector<Value> unbroadcast_operands(Value x);
  std::vector<Slot> broadcast_operands(Value x);

  // delegated.cpp
  std::optional<Slot> delegated(Value x);
  Slot add_node(xnn::Node node, std::vector<Slot> inputs, const Type& result);
  /// Of a pool or convolution.
  static xnn::Node window_node(Value layer);
  Slot delegated_layer(Value layer, const Type& result);
  Slot delegated_product(Value x);
  std::optional<Slot> delegated_bias(Value x);
  Slot delegated_clamp(Value x);
  Slot delegated_mean(Value total);
  std::optional<Slot> delegated_sum(Value x);
  std::optional<Slot> delegated_slice(Value x);
  std::optional<Slot> delegated_pad(Value x);
  std::optional<Slot> delegated_broadcast(Value x);
  Slot delegated_concat(std::span<const Value> parts, int64_t axis);
  Slot filled(DType dtype, Sizes shape, double value);
  /// The step of a convolution or fully connected layer, if it wrote `result` and has no bounds yet.
  Step* open_layer(Slot result);

  // integers.cpp
  Slot scaled_constant(const Tensor& numbers, xnn::Quantization quantization);
  Slot narrow_weights(Value weights);
  /// A layer with narrow weights that takes and gives floats.
  Slot layer_of_floats(Value layer, xnn::Node node, Slot data, Value weights, const Type& result);
  Slot embedding(Value x);
  /// For a value that is `held_in_bytes`.
  Slot bytes_of(Value x);
  Slot add_bytes(xnn::Node node, std::vector<Slot> inputs, Value like, const exporting::Rounding& rounding);
  /// `x` in bytes, from an integer operator where there is one.
  Slot rounded(Value x, const exporting::Rounding& rounding);
  std::optional<Slot> integer_layer(Value x, const xnn::Node& bounds, const exporting::Rounding& rounding);
  std::optional<Slot> integer_arithmetic(Value x, xnn::Node node, const exporting::Rounding& rounding);
  std::optional<Slot> integer_function(Value x, const exporting::Rounding& rounding);
  bool has_one_reader(Value x) const { return uses_.at(x.id()) == 1; }

  const State& state_;
  const StateLayout& layout_;
  Lowering lowering_;
  EdgeMethod edge_;
  /// Has the method's symbols.
  const Graph* graph_ = nullptr;
  /// Of the method's own nodes, which alone have legal roundings.
  std::vector<int> uses_;
  bool checks_come_first_ = false;
  std::map<int64_t, Slot> integers_;
  std::map<std::string, Slot> constants_;
  std::map<std::string, Slot> state_slots_;
  std::map<std::pair<Slot, std::string>, Slot> views_;
  std::set<std::string> checked_sizes_;
  int labels_ = 0;
  int depth_ = 0;
  int64_t position_ = 0;
};

}  // namespace kiln::executorch
