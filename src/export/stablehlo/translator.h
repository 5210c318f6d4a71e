#pragma once

#include "export/stablehlo/dynamic.h"
#include "export/stablehlo/stablehlo.h"

namespace kiln::stablehlo {

/// Of a pointwise operator, or of what a reduction applies. Throws UnsupportedError if there is none.
std::string name_of(Op op);

/// Writes lowered methods as MLIR functions.
class Translator : exporting::Emitter {
 public:
  Translator(Document& document, const State& state, Refusals& refusals);
  void add_method(const Method& method);
  void add_state_functions();

 private:
  struct Port {
    std::string name;
    Slot slot;
  };

  // translate.cpp: functions, state, sizes and loops.
  Slot argument(const std::string& name, const Type& type, std::vector<Port>& arguments);
  void finish(const std::vector<Port>& outputs);
  void add_function(std::string_view name, const std::vector<Port>& arguments, const std::vector<Port>& results,
                    std::string_view attributes, std::string_view body);
  Slot converted(Slot x, const Type& type);
  Slot cast_to(Slot x, const Type& type);
  Type type_of_state(const std::string& name) const;
  Type stored_type(const std::string& name) const;
  Slot load(const std::string& name);
  void store(const std::string& name, Slot value);
  Slot emit_constant(const Tensor& value) override;
  Slot emit_extent(Slot input, int axis) override;
  std::vector<Slot> emit_sizes(Graph graph, std::span<const Slot> inputs) override;
  Slot size_as_tensor(Slot size) override;
  Slot tensor_as_size(Slot tensor) override;
  std::vector<Slot> branch(Value x);
  std::vector<Slot> emit_loop(Value x) override;
  SizeSource size_source();
  Slot emit(Value x) override;
  Slot emit_tensor(Value x);

  // barriers.cpp: what keeps IREE from the fusions that fusion.h describes.
  /// Stops IREE fusing what computes `x` with what reads it.
  Slot barrier(Slot x, const Shape& shape = {});
  /// For a value that IREE would otherwise make one huge vector of, or put on the stack.
  Slot unfused(Slot x, const Shape& shape);
  Slot apart(Value x);
  Slot unsliced(Value x);
  /// Fused with a gather, IREE may compute only the elements that are gathered, though others read the rest.
  Slot whole(Value x);
  /// IREE cannot see through this choice, so it makes a real copy.
  Slot copy_of(Value x);
  /// For an operator that works in place.
  Slot overwritable(Value x);
  /// IREE packs values into buffers, those of a fixed size first. It loses the place of one that a loop carries if that
  /// place depends on a dynamic size.
  Slot isolated(Value x);

  // arithmetic.cpp
  std::string combiner(std::optional<Op> op, DType dtype);
  Slot pointwise(Value x);
  Slot reduction(Value x);
  Slot sorted_places(Value x);

  // layers.cpp
  Slot layer_operand(Value x);
  Slot product_of(Value x);
  Slot convolution(Value layer, const Type& type);
  Slot pool(Value layer, const Type& type);

  // movement.cpp
  Slot updated(Value x, Value values, int64_t axis, Value start);
  Slot put_rows(Value x);
  Slot sliced(Value x, Slot source);
  Slot taken(Value x, const std::vector<Slot>& operands);
  Slot unpacked(Value x);
  Slot rows_of(Value x);
  Slot moved(Value x, const std::vector<Slot>& operands);

  Document& document_;
  const State& state_;
  std::map<std::string, std::string> variables_;
  Function function_;
  bool writes_scalars_ = false;
  // Then most epilogues fork, in more ways than the graph shows.
  bool saves_for_backward_ = false;
};

}  // namespace kiln::stablehlo
