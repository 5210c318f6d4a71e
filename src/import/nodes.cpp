#include "import/nodes.h"

#include <algorithm>

#include "import/rules.h"
#include "import/schema.h"
#include "ir/strided.h"

namespace kiln {
namespace {

std::string between(std::string_view text, size_t begin, std::string_view terminator) {
  text.remove_prefix(std::min(begin, text.size()));
  return std::string(text.substr(0, text.find(terminator)));
}

// The innermost frame outside PyTorch itself, from a Python traceback.
std::string source_line(const std::string& trace) {
  constexpr std::string_view kFrame = "File \"";
  std::string line;
  bool found_outside = false;
  for (size_t at = trace.find(kFrame); at != std::string::npos; at = trace.find(kFrame, at + 1)) {
    const std::string path = between(trace, at + kFrame.size(), "\"");
    const bool outside = path.find("/torch/") == std::string::npos;
    if (found_outside && !outside) continue;
    found_outside = outside;
    const size_t end = std::min(trace.find('\n', at), trace.size());
    const std::string code = between(trace, trace.find_first_not_of(" \n", end), "\n");
    line = message("{}:{}", path.substr(path.rfind('/') + 1),
                   between(trace, at + kFrame.size() + path.size() + std::string_view("\", line ").size(), ","));
    if (!code.empty() && !code.starts_with(kFrame)) line += ": " + code;
  }
  return line;
}

std::shared_ptr<const Origin> origin_of(const Json& node) {
  const Json& metadata = node.at("metadata");
  // The stack is "key,path,class" for each module, outermost first, joined by semicolons.
  const std::string stack = metadata.value("nn_module_stack", "");
  const std::string module = between(stack, stack.find(',', stack.rfind(';') + 1) + 1, ",");
  return std::make_shared<const Origin>(Origin{module, source_line(metadata.value("stack_trace", ""))});
}

const Json& argument_at(const Json& node, size_t index) { return node.at("inputs").at(index).at("arg"); }

// Whether the result has the very strides that a view of the argument would, going by the traced example.
bool was_not_copied(const Scope& scope, const Json& argument, const Json& result) {
  const Json& from = scope.metadata_of(argument);
  const Json& to = scope.metadata_of(result);
  const Sizes shape = example_sizes(to.at("sizes"));
  const Sizes strides = example_sizes(to.at("strides"));
  require(strides.size() == shape.size() && from.at("strides").size() == from.at("sizes").size(),
          "strides are missing");
  const std::optional<Shape> as_view = reshaped_strides(to_shape(example_sizes(from.at("sizes"))),
                                                        to_shape(example_sizes(from.at("strides"))), to_shape(shape));
  for (size_t axis = 0; as_view && axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && (*as_view)[axis] != strides[axis]) return false;
  }
  return as_view.has_value();
}

// A disagreement here is a fault in a rule, and must not become a wrong answer.
Value checked_against_record(Value value, const Type& recorded) {
  require<ShapeError>(value.dtype() == recorded.dtype && std::ranges::equal(value.shape(), recorded.shape, may_equal),
                      "Kiln's result is {} where PyTorch's is {}", value.type(), recorded);
  Shape shape = value.shape();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (recorded.shape[axis].is_constant()) shape[axis] = recorded.shape[axis];
  }
  return reshape(value, shape);
}

void import_aten(Scope& scope, const Json& node, const FoundRule& found) {
  const AtenCall call(scope, node);
  const std::vector<Value> values = found.rule->import(call).values;
  call.require_all_read();
  const std::vector<const Json*> results = tensor_results(node);
  require<ShapeError>(values.size() == results.size(), "Kiln gives {} results where PyTorch gives {}", values.size(),
                      results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i] == nullptr) continue;
    const Type recorded = scope.type_of(*results[i]);
    Value value = checked_against_record(found.in_place ? cast(values[i], recorded.dtype) : values[i], recorded);
    if (found.in_place) {
      TensorRef& target = scope.tensor(content_of(argument_at(node, 0)));
      if (value.id() != target.read().id()) target.write(value, scope.tracks_gradients());
      scope.define(*results[i], TensorRef(target));
      continue;
    }
    const Json* source = found.aliasing == Aliasing::None ? nullptr : &content_of(argument_at(node, 0));
    if (source != nullptr && source->is_array()) source = &source->at(i);
    const bool aliases = source != nullptr && scope.tensor(*source).leads_to(value) &&
                         (found.aliasing == Aliasing::Always ||
                          (!call.flag_or("copy", false) && was_not_copied(scope, *source, *results[i])));
    // What no_grad hands back unchanged is the same tensor, and keeps its history.
    const bool unchanged = aliases && value.id() == scope.tensor(*source).read().id();
    if (!scope.tracks_gradients() && !unchanged) value = detach(value);
    scope.define(*results[i], aliases ? scope.tensor(*source).view(value) : TensorRef(value));
  }
}

// no_grad and autocast regions are nested graphs, whose arguments follow the graph itself.
void import_region(Scope& outer, const Json& node, size_t graph_index, bool tracks_gradients, Refusals& refusals) {
  Scope inner(outer.context(), argument_at(node, graph_index).at("as_graph").at("graph"), tracks_gradients);
  size_t position = graph_index;
  for (const Json& parameter : items_of(inner.json().at("inputs"))) {
    const Json& argument = argument_at(node, ++position);
    if (tag_of(parameter) == "as_tensor") inner.define(content_of(parameter), outer.tensor(content_of(argument)));
  }
  import_nodes(inner, refusals);
  const std::vector<const Json*> inner_results = tensor_results(inner.json());
  const std::vector<const Json*> results = tensor_results(node);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i] == nullptr) continue;
    require(i < inner_results.size() && inner_results[i] != nullptr, "a region has too few results");
    outer.define(*results[i], inner.tensor(*inner_results[i]));
  }
}

// PyTorch records what such a node gives as an expression over the inputs' sizes, so it needs no rule.
bool computes_only_sizes(const Json& node, std::string_view name) {
  const Json& outputs = node.at("outputs");
  const bool reads_data =
      name.starts_with("aten.item") || name.starts_with("aten._local_scalar_dense") || name.starts_with("higher_order");
  return !reads_data && outputs.size() == 1 && tag_of(outputs.at(0)).starts_with("as_sym_");
}

void import_node(Scope& scope, const Json& node, std::string_view name, Refusals& refusals) {
  if (name == "higher_order.wrap_with_set_grad_enabled") {
    return import_region(scope, node, 1, content_of(argument_at(node, 0)).get<bool>(), refusals);
  }
  if (name == "higher_order.wrap_with_autocast") {
    require<UnsupportedError>(content_of(argument_at(node, 0)) != "cpu" || content_of(argument_at(node, 2)) == false,
                              "autocast is not supported; convert the model's dtypes instead");
    return import_region(scope, node, 4, scope.tracks_gradients(), refusals);
  }
  if (name == "aten._assert_scalar.default") return scope.graph().guards.push_back(scope.number(argument_at(node, 0)));
  if (name == "aten._assert_tensor_metadata.default" || computes_only_sizes(node, name)) return;
  const FoundRule found = find_rule(name);
  require<UnsupportedError>(
      found.rule != nullptr, "{}",
      name.starts_with("aten.") || name.starts_with("higher_order.")
          ? "Kiln has no such operator"
          : "a custom operator; register a decomposition for it, or write it with PyTorch's operators");
  import_aten(scope, node, found);
}

}  // namespace

void Refusals::add(const std::string& problem, const Origin& origin) {
  auto entry = std::ranges::find_if(places_, [&](const auto& known) { return known.first == problem; });
  if (entry == places_.end()) entry = places_.insert(entry, {problem, {}});
  if (std::ranges::count(entry->second, to_text(origin)) == 0) entry->second.push_back(to_text(origin));
}

void Refusals::report() const {
  if (places_.empty()) return;
  constexpr size_t kMostPlaces = 5;
  std::string text = "The model uses operators that Kiln does not support:";
  for (const auto& [problem, places] : places_) {
    text += "\n  " + problem;
    for (size_t i = 0; i < std::min(places.size(), kMostPlaces); ++i) text += "\n    " + places[i];
    if (places.size() > kMostPlaces) text += message("\n    and in {} more places", places.size() - kMostPlaces);
  }
  throw UnsupportedError(text);
}

void import_nodes(Scope& scope, Refusals& refusals) {
  constexpr std::string_view kPrefix = "torch.ops.";
  for (const Json& node : items_of(scope.json().at("nodes"))) {
    std::string_view name = node.at("target").get_ref<const std::string&>();
    if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
    const std::shared_ptr<const Origin> origin = origin_of(node);
    scope.graph().origin = origin;
    try {
      import_node(scope, node, name, refusals);
      continue;
    } catch (const AlreadyRefused&) {
      if (refusals.empty()) throw;
    } catch (const UnsupportedError& error) {
      refusals.add(message("{}: {}", name, error.what()), *origin);
    } catch (const ShapeError& error) {
      refusals.add(message("{}: {}", name, error.what()), *origin);
    }
    // Stand-ins let the operators that follow be tried too.
    for (const Json* result : tensor_results(node)) {
      try {
        if (result != nullptr) scope.define(*result, TensorRef(full(scope.graph(), scope.type_of(*result), 0)));
      } catch (const UnsupportedError&) {  // NOLINT(bugprone-empty-catch): its readers will be skipped
      }
    }
  }
}

}  // namespace kiln
