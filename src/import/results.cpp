// Runs an operator's rule, and makes its values the node's results: new tensors, views, or writes to an argument.
#include <algorithm>

#include "import/nodes.h"
#include "import/schema.h"
#include "ir/strided.h"

namespace kiln {
namespace {

// Whether the result has the very strides that a view of the argument would, going by the traced example.
bool was_not_copied(const Scope& scope, const Json& argument, const Json& result) {
  const Json& from = scope.metadata_of(argument);
  const Json& to = scope.metadata_of(result);
  const std::vector<Sizes> examples =
      example_sizes_together({&from.at("sizes"), &from.at("strides"), &to.at("sizes"), &to.at("strides")});
  const Sizes& shape = examples[2];
  const Sizes& strides = examples[3];
  require(strides.size() == shape.size() && examples[1].size() == examples[0].size(), "strides are missing");
  const std::optional<Shape> as_view = reshaped_strides(to_shape(examples[0]), to_shape(examples[1]), to_shape(shape));
  for (size_t axis = 0; as_view && axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && (*as_view)[axis] != strides[axis]) return false;
  }
  return as_view.has_value();
}

class ResultWriter {
 public:
  ResultWriter(Scope& scope, const Json& node, const FoundRule& found)
      : scope_(scope), node_(node), found_(found), results_(tensor_results(node)) {}

  void define_all(const std::vector<Value>& values, Part part) const {
    require<ShapeError>(values.size() == results_.size(), "Kiln gives {} results where PyTorch gives {}", values.size(),
                        results_.size());
    for (size_t i = 0; i < values.size(); ++i) define(i, values[i], part);
  }

  // A complex result takes two of the values.
  void define_pairs(const std::vector<Value>& values) const {
    size_t next = 0;
    for (size_t i = 0; i < results_.size(); ++i) {
      require<ShapeError>(results_[i] != nullptr, "its result {} is not a tensor", i);
      for (Part part : scope_.parts_of(*results_[i])) define(i, values.at(next++), part);
    }
  }

 private:
  void define(size_t index, Value value, Part part) const {
    if (results_[index] == nullptr) return;
    const Json& result = *results_[index];
    if (value.id() < 0) return scope_.withhold(result);
    if (found_.in_place) return write(result, value, part);
    value = checked_against_record(scope_, result, value);
    const Json* source = viewed_by(index);
    const bool aliases = source != nullptr && found_.aliasing != Aliasing::Detached &&
                         scope_.is_complex(*source) == scope_.is_complex(result) &&
                         scope_.tensor(*source, part).leads_to(value);
    // What no_grad hands back unchanged is the same tensor, and keeps its history.
    const bool unchanged = aliases && value.id() == scope_.tensor(*source, part).read().id();
    if (!scope_.mode().tracks_gradients && !unchanged) value = detach(value);
    scope_.define(result, aliases ? scope_.tensor(*source, part).view(value) : TensorRef(value), part);
    if (aliases) return scope_.note_view(result, *source);
    if (source == nullptr || found_.aliasing == Aliasing::WhenPossible) return;
    for (Part sealed : scope_.parts_of(*source)) scope_.tensor(*source, sealed).seal();
    scope_.tensor(result, part).seal();
  }

  // The tensor whose storage PyTorch's result shares, or null.
  const Json* viewed_by(size_t index) const {
    if (found_.aliasing == Aliasing::None) return nullptr;
    const Json* source = &content_of(argument_at(node_, 0));
    if (source->is_array()) source = &source->at(index);
    if (found_.aliasing == Aliasing::OfStorage) return &scope_.origin_of(*source);
    if (found_.aliasing != Aliasing::WhenPossible) return source;
    const bool copies = AtenCall(scope_, node_).flag_or("copy", false);
    return !copies && was_not_copied(scope_, *source, *results_[index]) ? source : nullptr;
  }

  void write(const Json& result, Value value, Part part) const {
    const Json& inputs = node_.at("inputs");
    const bool has_out = !inputs.empty() && inputs.back().at("name") == "out";
    const Json& argument = content_of(argument_at(node_, has_out ? inputs.size() - 1 : 0));
    TensorRef& target = scope_.tensor(argument, part);
    value = checked_against_record(scope_, result, cast(value, target.read().dtype()));
    // PyTorch gives an empty `out` new storage of the right size.
    if (has_out && product(target.read().shape()) == 0) target = TensorRef(value);
    if (value.id() != target.read().id()) target.write(value, scope_.mode().tracks_gradients);
    scope_.define(result, TensorRef(target), part);
    scope_.note_view(result, argument);
  }

  Scope& scope_;
  const Json& node_;
  FoundRule found_;
  std::vector<const Json*> results_;
};

std::vector<Value> run_rule(Scope& scope, const Json& node, const FoundRule& found, Part part = Part::Real) {
  const AtenCall call(scope, node, part, found.rule->widens);
  std::vector<Value> values = found.rule->import(call).values;
  const std::vector<const Json*> results = tensor_results(node);
  for (size_t i = 0; found.rule->widens && i < std::min(values.size(), results.size()); ++i) {
    if (results[i] == nullptr || values[i].id() < 0 || values[i].dtype() != DType::Float32) continue;
    values[i] = cast(values[i], dtype_from_schema(scope.metadata_of(*results[i]).at("dtype")));
  }
  if (found.in_place) call.ignore({"out"});
  call.require_all_read();
  return values;
}

}  // namespace

// A disagreement here is a fault in a rule, and must not become a wrong answer.
Value checked_against_record(Scope& scope, const Json& result, Value value) {
  const Type recorded = scope.adopt_sizes(result, value);
  require<ShapeError>(value.dtype() == recorded.dtype && std::ranges::equal(value.shape(), recorded.shape, may_equal),
                      "Kiln's result is {} where PyTorch's is {}", value.type(), recorded);
  Shape shape = value.shape();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (recorded.shape[axis].is_constant()) shape[axis] = recorded.shape[axis];
  }
  return reshape(value, shape);
}

bool import_by_rule(Scope& scope, const Json& node, std::string_view name) {
  const auto is_complex = [&](const Json* tensor) { return tensor != nullptr && scope.is_complex(*tensor); };
  const bool gives_complex = std::ranges::any_of(tensor_results(node), is_complex);
  const bool meets_complex = gives_complex || std::ranges::any_of(tensor_arguments(node), is_complex);
  if (const FoundRule found = find_rule(name, meets_complex); found.rule != nullptr) {
    const ResultWriter writer(scope, node, found);
    const std::vector<Value> values = run_rule(scope, node, found);
    meets_complex ? writer.define_pairs(values) : writer.define_all(values, Part::Real);
    return true;
  }
  const FoundRule found = find_rule(name);
  if (!meets_complex || found.rule == nullptr) return false;
  // A linear operator treats the two parts alike. Both are worked out before either is written.
  require<UnsupportedError>(gives_complex && aten::is_linear(*found.rule), "Kiln lacks it for complex tensors");
  const std::vector<Value> real = run_rule(scope, node, found);
  const std::vector<Value> imaginary = run_rule(scope, node, found, Part::Imaginary);
  const ResultWriter writer(scope, node, found);
  writer.define_all(real, Part::Real);
  writer.define_all(imaginary, Part::Imaginary);
  return true;
}

}  // namespace kiln
