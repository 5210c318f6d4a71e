#include "import/nodes.h"

#include <algorithm>

#include "import/schema.h"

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

void list_tensors(const Json& part, std::vector<const Json*>& tensors) {
  if (part.is_object() && part.size() == 1 && part.contains("name")) return tensors.push_back(&part);
  if (!part.is_structured() || part.contains("graph")) return;
  for (const Json& item : part) list_tensors(item, tensors);
}

// A rule may decline some of an operator's forms, and PyTorch's decomposition may then still serve.
void import_node(Scope& scope, const Json& node, std::string_view name, MissingOperators& missing) {
  if (import_number(scope, node, name) || import_higher_order(scope, node, name, missing)) return;
  try {
    if (import_by_rule(scope, node, name)) return;
  } catch (const Error&) {
    try {
      if (import_decomposed(scope, node)) return;
    } catch (const UnsupportedError&) {  // NOLINT(bugprone-empty-catch): the rule's own reason says more
    }
    throw;
  }
  if (import_decomposed(scope, node)) return;
  const bool is_pytorchs = name.starts_with("aten.") || name.starts_with("prims.") || name.starts_with("torchvision.");
  throw UnsupportedError(is_pytorchs ? "Kiln has no such operator"
                                     : "a custom operator with no decomposition; write it with PyTorch's operators, or "
                                       "register one with torch._decomp.register_decomposition before compiling");
}

}  // namespace

std::string_view operator_name(std::string_view target) {
  constexpr std::string_view kPrefix = "torch.ops.";
  return target.substr(target.starts_with(kPrefix) ? kPrefix.size() : 0);
}

std::vector<const Json*> tensor_arguments(const Json& node) {
  std::vector<const Json*> tensors;
  list_tensors(node.at("inputs"), tensors);
  return tensors;
}

void MissingOperators::add(const std::string& problem, const Origin& origin) {
  auto entry = std::ranges::find_if(places_, [&](const auto& known) { return known.first == problem; });
  if (entry == places_.end()) entry = places_.insert(entry, {problem, {}});
  if (std::ranges::count(entry->second, to_text(origin)) == 0) entry->second.push_back(to_text(origin));
}

void MissingOperators::report() const {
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

void import_nodes(Scope& scope, MissingOperators& missing) {
  const std::shared_ptr<const Origin> around = scope.graph().origin;
  for (const Json& node : items_of(scope.json().at("nodes"))) {
    const std::string_view name = operator_name(node.at("target").get_ref<const std::string&>());
    const std::shared_ptr<const Origin> origin = scope.mode().decomposing.empty() ? origin_of(node) : around;
    scope.graph().origin = origin;
    try {
      import_node(scope, node, name, missing);
      continue;
    } catch (const AlreadyRefused&) {
      if (missing.empty()) throw;
    } catch (const UnsupportedError& error) {
      missing.add(message("{}: {}", name, error.what()), *origin);
    } catch (const ShapeError& error) {
      missing.add(message("{}: {}", name, error.what()), *origin);
    }
    // Stand-ins let the operators that follow be tried too.
    for (const Json* result : tensor_results(node)) {
      try {
        for (Part part : result != nullptr ? scope.parts_of(*result) : std::span<const Part>())
          scope.define(*result, TensorRef(full(scope.graph(), scope.type_of(*result), 0)), part);
      } catch (const UnsupportedError&) {  // NOLINT(bugprone-empty-catch): its readers will be skipped
      }
    }
  }
}

}  // namespace kiln
