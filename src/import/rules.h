#pragma once

#include "import/aten_call.h"

namespace kiln {

/// What a rule returns: most often one value.
struct Results {
  // NOLINTBEGIN(google-explicit-constructor): a rule reads best when it just returns its values
  Results(Value value) : values{value} {}
  Results(std::vector<Value> list) : values(std::move(list)) {}
  // NOLINTEND(google-explicit-constructor)
  Results(std::initializer_list<Value> list) : values(list) {}

  std::vector<Value> values;
};

enum class Aliasing : uint8_t {
  None,
  /// The results are views of the first argument.
  Always,
  /// They are whenever PyTorch could avoid a copy, as with `reshape`.
  WhenPossible,
};

/// The importer itself handles the in-place (`add_`) and copying (`view_copy`) forms, source lines, and checking the
/// results against the types that PyTorch recorded.
struct ImportRule {
  /// Overloads in the `aten` namespace, separated by spaces. A bare name means `.default`.
  std::string_view operators;
  Results (*import)(const AtenCall&);
  Aliasing aliasing = Aliasing::None;
};

struct FoundRule {
  const ImportRule* rule = nullptr;
  Aliasing aliasing = Aliasing::None;
  bool in_place = false;
};

/// `name` is like "aten.add_.Tensor". The rule is null if there is none.
FoundRule find_rule(std::string_view name);

// One for each file in aten/.
namespace aten {
using Rules = std::span<const ImportRule>;
Rules arithmetic_rules();
Rules activation_rules();
Rules view_rules();
Rules assembly_rules();
Rules indexing_rules();
Rules reduction_rules();
Rules product_rules();
Rules window_rules();
Rules normalization_rules();
Rules loss_rules();
Rules random_rules();

// Shared between those files.
Value log_sigmoid(Value x);
Value dropout(const AtenCall& call, Value x, double probability, const Shape& mask_shape);
Value absolute_power_sum(Value x, double power, const Sizes& axes);
}  // namespace aten

}  // namespace kiln
