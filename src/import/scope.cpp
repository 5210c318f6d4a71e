#include "import/scope.h"

#include <algorithm>

#include "import/schema.h"
#include "ir/control.h"
#include "ir/module.h"

namespace kiln {
namespace {

const std::string& name_of(const Json& argument) { return argument.at("name").get_ref<const std::string&>(); }

// The name that a symbolic number goes by in its graph, or null.
const Json* number_name(const Json& argument) {
  const bool named = tag_of(argument).starts_with("as_sym_") && content_of(argument).contains("as_name");
  return named ? &content_of(content_of(argument)) : nullptr;
}

}  // namespace

Mode Scope::inner_mode() const {
  constexpr int kMaxDepth = 32;
  require<UnsupportedError>(mode_.depth < kMaxDepth, "graphs nest more than {} deep", kMaxDepth);
  return {mode_.tracks_gradients, mode_.autocasts, mode_.depth + 1, mode_.decomposing};
}

TensorRef& Scope::tensor(const Json& argument, Part part) {
  auto& tensors = tensors_[static_cast<size_t>(part)];
  const auto found = tensors.find(name_of(argument));
  if (found != tensors.end()) return found->second;
  require<UnsupportedError>(!withheld_.contains(name_of(argument)),
                            "The model uses '{}', a result that serves only PyTorch's own backward pass",
                            name_of(argument));
  throw AlreadyRefused();  // NOLINT(bugprone-std-exception-baseclass)
}

void Scope::withhold(const Json& argument) { withheld_.insert(name_of(argument)); }

void Scope::define(const Json& argument, const TensorRef& tensor, Part part) {
  tensors_[static_cast<size_t>(part)].insert_or_assign(name_of(argument), tensor);
}

const Json& Scope::metadata_of(const Json& argument) const { return json_.at("tensor_values").at(name_of(argument)); }

bool Scope::is_complex(const Json& argument) const { return is_complex_code(metadata_of(argument).at("dtype")); }

std::span<const Part> Scope::parts_of(const Json& argument) const {
  static constexpr Part kParts[] = {Part::Real, Part::Imaginary};
  return {kParts, is_complex(argument) ? 2U : 1U};
}

Type Scope::type_of(const Json& argument) {
  const Json& metadata = metadata_of(argument);
  require<UnsupportedError>(metadata.at("layout") == kStridedLayout, "sparse tensors are not supported");
  Type type{dtype_from_schema(metadata.at("dtype")), {}};
  for (const Json& size : items_of(metadata.at("sizes"))) type.shape.push_back(number(size));
  return type;
}

const Json& Scope::origin_of(const Json& argument) const {
  const auto found = origins_.find(name_of(argument));
  return found == origins_.end() ? argument : *found->second;
}

void Scope::note_view(const Json& view, const Json& source) { origins_[name_of(view)] = &origin_of(source); }

// PyTorch asserts any tighter lower bound in the graph itself, and older releases record 2 where they admit 0.
Symbol Scope::bounded(const std::string& name) const {
  const Json range = symbols_.ranges != nullptr ? symbols_.ranges->value(name, Json::object()) : Json::object();
  Symbol symbol{name, kLeastNumber};
  if (range.value("min_val", Json()).is_number() && range.at("min_val") >= 0) symbol.min = 0;
  if (range.value("max_val", Json()).is_number() && !is_beyond_int64(range.at("max_val")))
    symbol.max = std::max(range.at("max_val").get<int64_t>(), symbol.min);
  return symbol;
}

Dim Scope::symbol_named(const std::string& name) {
  if (const auto found = symbols_.known.find(name); found != symbols_.known.end()) return found->second;
  const auto waiting = symbols_.waiting.find(name);
  require<UnsupportedError>(waiting != symbols_.waiting.end() && !is_floating(waiting->second.dtype()),
                            "it needs the number {}, which depends on the data in a way that Kiln cannot follow", name);
  return symbols_.known[name] = measure(waiting->second, bounded(name));
}

Dim Scope::expression(const Json& symbolic) {
  const auto text = symbolic.at("expr_str").get<std::string>();
  if (const auto found = symbols_.parsed.find(text); found != symbols_.parsed.end()) return found->second;
  return symbols_.parsed[text] = parse_dim(text, [&](const std::string& name) { return symbol_named(name); });
}

const Json& Scope::definition_of(const Json& argument) const {
  const Json* name = number_name(argument);
  if (name == nullptr) return content_of(argument);
  const Json& value = json_.at(tag_of(argument).substr(3) + "_values").at(name->get<std::string>());
  require(!tag_of(value).starts_with("as_sym"), "a symbolic value refers to another");
  return value;
}

Dim Scope::number(const Json& argument) {
  const std::string& tag = tag_of(argument);
  const Json& content = content_of(argument);
  if (tag == "as_int") return is_beyond_int64(content) ? Dim::real(content.get<double>()) : content.get<int64_t>();
  if (tag == "as_bool") return content.get<bool>() ? 1 : 0;
  if (tag == "as_float") return Dim::real(real_from_json(content));
  if (tag == "as_expr") return expression(content);
  require<UnsupportedError>(tag == "as_sym_int" || tag == "as_sym_float" || tag == "as_sym_bool",
                            "it is given a {} where Kiln expects a number",
                            tag.substr(std::min<size_t>(3, tag.size())));
  return number(definition_of(argument));
}

std::optional<Value> Scope::number_from_data(const Json& argument) const {
  const Json* name = number_name(argument);
  const auto found = name == nullptr ? numbers_.end() : numbers_.find(name->get<std::string>());
  return found == numbers_.end() ? std::nullopt : std::optional(found->second);
}

Value Scope::number_as_value(const Json& argument) {
  if (const std::optional<Value> value = number_from_data(argument)) return *value;
  if (tag_of(argument) == "as_float") return scalar(graph(), DType::Float64, real_from_json(content_of(argument)));
  return scalar(graph(), dtype_of_number(argument), number(argument));
}

void Scope::define_number(const Json& argument, Value value) {
  const Json* name = number_name(argument);
  if (name == nullptr) return;
  value = detach(reshape(cast(value, dtype_of_number(argument)), {}));
  numbers_.insert_or_assign(name->get<std::string>(), value);
  if (const auto symbol = new_symbol(definition_of(argument))) symbols_.waiting.emplace(*symbol, value);
}

std::optional<std::string> Scope::new_symbol(const Json& size) const {
  if (tag_of(size) != "as_expr") return std::nullopt;
  constexpr std::string_view kOpening = "Symbol('";
  auto name = content_of(size).at("expr_str").get<std::string>();
  if (name.starts_with(kOpening))
    name = name.substr(kOpening.size(), name.find('\'', kOpening.size()) - kOpening.size());
  const bool is_name = name.find_first_of("( *") == std::string::npos;
  return is_name && !symbols_.known.contains(name) && !symbols_.waiting.contains(name) ? std::optional(name)
                                                                                       : std::nullopt;
}

bool Scope::is_settled(const Json& argument) const {
  if (number_name(argument) == nullptr || tag_of(definition_of(argument)) != "as_expr") return true;
  bool settled = true;
  parse_dim(content_of(definition_of(argument)).at("expr_str").get<std::string>(), [&](const std::string& name) {
    settled = settled && symbols_.known.contains(name);
    return Dim::symbol(0, {name});
  });
  return settled;
}

Type Scope::adopt_sizes(const Json& argument, Value value) {
  const Json& sizes = metadata_of(argument).at("sizes");
  for (size_t axis = 0; axis < std::min(sizes.size(), value.shape().size()); ++axis) {
    if (const auto name = new_symbol(sizes.at(axis))) symbols_.known[*name] = value.shape()[axis];
  }
  return type_of(argument);
}

void Scope::require_on_call(const Dim& condition) const {
  if (condition == 1) return;
  if (!context_.is_subgraph && !depends_on_data(graph(), condition)) return graph().guards.push_back(condition);
  require_true(scalar(graph(), DType::Int64, condition), message("The model needs {}, which does not hold", condition));
}

Value Scope::random_state() const {
  if (context_.random_state) return *context_.random_state;
  require<UnsupportedError>(!context_.is_subgraph, "it draws random numbers inside a loop");
  return *(context_.random_state = graph().read_state(kRandomState, {DType::Int64, {2}}));
}

}  // namespace kiln
