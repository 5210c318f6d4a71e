// For an operator that has no rule, asks for PyTorch's own decomposition and imports that in its place.
#include "core/elements.h"
#include "import/nodes.h"
#include "import/pt2/exported.h"
#include "import/schema.h"

namespace kiln {
namespace {

// The call with no names in it, so that equal calls read alike. Tensors and symbolic numbers become descriptions.
Json described(const Scope& scope, const Json& part) {
  if (part.is_object() && part.size() == 1 && part.contains("name")) return {{"tensor", scope.metadata_of(part)}};
  if (part.is_object() && part.contains("as_name")) {
    const Json& integers = scope.json().at("sym_int_values");
    return integers.value(part.at("as_name").get<std::string>(), Json({{"unknown", true}}));
  }
  Json copy = part;
  if (part.is_structured()) {
    for (Json& item : copy) item = described(scope, item);
  }
  return copy;
}

Tensor tensor_from(const Json& elements, const Type& type) {
  if (!is_floating(type.dtype)) return tensor_of(type.dtype, evaluate(type.shape, {}), elements.get<Sizes>());
  std::vector<double> reals;
  for (const Json& element : items_of(elements)) reals.push_back(real_from_json(element));
  return tensor_of(type.dtype, evaluate(type.shape, {}), reals);
}

// Those inputs and outputs that are not tensors are symbolic numbers.
void connect_inputs(Scope& outer, const Json& node, Scope& inner, bool shares_storage) {
  const std::vector<const Json*> arguments = tensor_arguments(node);
  size_t next = 0;
  for (const Json& parameter : items_of(inner.json().at("inputs"))) {
    if (tag_of(parameter) != "as_tensor") continue;
    const Json& argument = *arguments.at(next++);
    for (Part part : outer.parts_of(argument)) {
      TensorRef& tensor = outer.tensor(argument, part);
      inner.define(content_of(parameter), shares_storage ? tensor : TensorRef(tensor.read()), part);
    }
  }
}

void connect_results(Scope& outer, const Json& node, Scope& inner, bool shares_storage) {
  const std::vector<const Json*> results = tensor_results(node);
  const std::vector<const Json*> inner_results = tensor_results(inner.json());
  if (results.size() == 1 && tag_of(node.at("outputs").at(0)).starts_with("as_sym_"))
    return outer.define_number(node.at("outputs").at(0), inner.number_as_value(inner.json().at("outputs").at(0)));
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i] == nullptr) continue;
    require<UnsupportedError>(i < inner_results.size() && inner_results[i] != nullptr &&
                                  inner.is_complex(*inner_results[i]) == outer.is_complex(*results[i]),
                              "its decomposition gives other results than it does");
    for (Part part : outer.parts_of(*results[i])) {
      TensorRef& tensor = inner.tensor(*inner_results[i], part);
      const Value value = checked_against_record(outer, *results[i], tensor.read());
      outer.define(*results[i], shares_storage ? tensor.view(value) : TensorRef(value), part);
    }
  }
}

}  // namespace

bool import_decomposed(Scope& scope, const Json& node) {
  Mode mode = scope.inner_mode();
  if (!decomposer() || !mode.decomposing.insert(node.at("target").get<std::string>()).second) return false;
  const Json call = {{"target", node.at("target")}, {"inputs", described(scope, node.at("inputs"))}};
  const std::optional<std::string> text = decomposer()(write_json(call));
  if (!text) return false;
  const Json answer = parse_json(*text);
  SymbolTable symbols;
  for (const auto& [name, size] : answer.at("symbols").items()) symbols.known[name] = scope.number(size);
  Scope inner(scope.context(), symbols, answer.at("graph"), mode);
  const bool shares_storage = answer.at("shares_storage");
  connect_inputs(scope, node, inner, shares_storage);
  for (const auto& [name, elements] : answer.at("constants").items()) {
    const Json argument = {{"name", name}};
    inner.define(argument, TensorRef(constant(scope.graph(), tensor_from(elements, inner.type_of(argument)))));
  }
  MissingOperators missing;
  import_nodes(inner, missing);
  // Within another decomposition, only the operator at the bottom is worth naming.
  if (!missing.empty()) {
    const std::string& cause = missing.first();
    constexpr std::string_view kNeeds = "Kiln has no rule for it, and its decomposition needs ";
    const size_t nested = cause.find(kNeeds);
    throw UnsupportedError(nested == std::string::npos ? std::string(kNeeds) + cause : cause.substr(nested));
  }
  connect_results(scope, node, inner, shares_storage);
  for (const Json& guard : items_of(answer.at("guards"))) inner.require_on_call(inner.number(guard));
  return true;
}

}  // namespace kiln
