#pragma once

#include <optional>
#include <set>

#include "formats/json_fwd.h"
#include "ir/builder.h"

namespace kiln {

class Scope;

enum class Part : uint8_t { Real, Imaginary };

/// One ATen node, as its import rule sees it. Arguments go by the names in the operator's schema; the archive leaves
/// defaults out. An argument that the rule never asks for gets the node refused, so none is dropped unnoticed.
class AtenCall {
 public:
  /// The call shows one `part` of each complex argument. The imaginary part of a real one is zero.
  /// If it `widens`, it shows half-precision arguments and results as float32.
  AtenCall(Scope& scope, const Json& node, Part part = Part::Real, bool widens = false)
      : scope_(scope), node_(node), part_(part), widens_(widens) {}

  AtenCall imaginary() const { return {scope_, node_, Part::Imaginary, widens_}; }

  Graph& graph() const;
  /// Whether the argument is there and not None.
  bool has(std::string_view name) const;
  bool is_tensor(std::string_view name) const;
  bool is_complex(std::string_view name) const;
  /// Whether it is a number from the data, which is cheaper as an `operand` than as a `dim`.
  bool is_from_data(std::string_view name) const;

  Value tensor(std::string_view name) const;
  std::optional<Value> optional_tensor(std::string_view name) const;
  std::vector<Value> tensors(std::string_view name) const;
  std::vector<std::optional<Value>> optional_tensors(std::string_view name) const;
  /// The first argument, whatever its name.
  Value self() const;

  /// A tensor or a number, as a value of `dtype`.
  Value operand(std::string_view name, DType dtype) const;
  Value operand_or(std::string_view name, DType dtype, double fallback) const;
  /// PyTorch's common dtype for these arguments.
  DType promoted(std::initializer_list<std::string_view> names) const;

  Dim dim(std::string_view name) const;
  Shape dims(std::string_view name) const;
  int64_t integer(std::string_view name) const { return dim(name).constant(); }
  int64_t integer_or(std::string_view name, int64_t fallback) const { return has(name) ? integer(name) : fallback; }
  bool flag_or(std::string_view name, bool fallback) const { return has(name) ? integer(name) != 0 : fallback; }
  double real(std::string_view name) const;
  double real_or(std::string_view name, double fallback) const { return has(name) ? real(name) : fallback; }
  /// The number, if the argument is a fixed one.
  std::optional<double> literal(std::string_view name) const;
  std::vector<double> reals(std::string_view name) const;
  std::string text_or(std::string_view name, const std::string& fallback) const;
  /// Empty when the argument is missing; a lone integer gives one entry.
  Sizes integers(std::string_view name) const;
  /// One entry for each of `count` axes.
  Sizes per_axis(std::string_view name, size_t count, int64_t fallback) const;

  /// What PyTorch recorded of a result.
  Type result_type(size_t index = 0) const;
  size_t result_count() const;
  bool has_result(size_t index) const;
  size_t result_rank() const;
  /// False if the first result has a size that depends on the data, which the rule must then work out itself.
  bool knows_result_shape() const;
  DType dtype() const;

  /// The storage behind the first argument, flattened, and where in it the argument starts.
  std::pair<Value, Dim> storage() const;
  /// The offset in PyTorch's storage at which `storage` starts.
  Dim storage_start() const;

  /// A symbol for how many of the mask's elements are true.
  Dim count_of(Value mask) const;
  /// Refuses the calls on which `condition` is false.
  void require_on_call(const Dim& condition) const;

  /// For operators that change an argument besides returning a result.
  void overwrite(std::string_view name, Value value) const;
  /// A fresh draw, uniform in [0, 1).
  Value random(const Shape& shape) const;

  /// For arguments that the recorded result already accounts for, or that make no difference here.
  void ignore(std::initializer_list<std::string_view> names) const { read_.insert(names.begin(), names.end()); }
  /// Throws UnsupportedError if an argument that matters was never asked for.
  void require_all_read() const;

 private:
  const Json* find(std::string_view name) const;
  const Json& get(std::string_view name) const;

  const Json& first_result() const;
  DType shown(DType dtype) const { return widens_ ? widened(dtype) : dtype; }
  Value read(const Json& tensor, bool is_index) const;

  Scope& scope_;
  const Json& node_;
  Part part_;
  bool widens_;
  mutable std::set<std::string_view> read_;
};

/// The schema's TensorArguments among a node's outputs, in order; null for a result that is not a tensor.
std::vector<const Json*> tensor_results(const Json& node);

}  // namespace kiln
