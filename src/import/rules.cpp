#include "import/rules.h"

#include <map>
#include <sstream>

#include "import/exported.h"

namespace kiln {
namespace {

using RuleTable = std::map<std::string, const ImportRule*, std::less<>>;

const RuleTable& rule_table() {
  static const RuleTable table = [] {
    using namespace aten;  // NOLINT(google-build-using-namespace)
    RuleTable rules;
    for (Rules family :
         {arithmetic_rules(), activation_rules(), view_rules(), assembly_rules(), indexing_rules(), reduction_rules(),
          product_rules(), window_rules(), normalization_rules(), loss_rules(), random_rules()}) {
      for (const ImportRule& rule : family) {
        std::istringstream names{std::string(rule.operators)};
        for (std::string name; names >> name;)
          rules["aten." + name + (name.find('.') == std::string::npos ? ".default" : "")] = &rule;
      }
    }
    return rules;
  }();
  return table;
}

const ImportRule* rule_named(std::string_view name) {
  const auto found = rule_table().find(name);
  return found == rule_table().end() ? nullptr : found->second;
}

}  // namespace

FoundRule find_rule(std::string_view name) {
  if (const ImportRule* rule = rule_named(name)) return {rule, rule->aliasing};
  const size_t dot = std::min(name.rfind('.'), name.size());
  const std::string base(name.substr(0, dot));
  const std::string overload(name.substr(dot));
  if (base.ends_with("_copy")) return {rule_named(base.substr(0, base.size() - 5) + overload)};
  if (base.starts_with("aten.__i")) return {rule_named("aten.__" + base.substr(8) + overload), Aliasing::None, true};
  const ImportRule* rule = base.ends_with('_') ? rule_named(base.substr(0, base.size() - 1) + overload) : nullptr;
  // `unsqueeze_` and its kind change only how the storage is seen.
  if (rule != nullptr && rule->aliasing == Aliasing::Always) return {rule, Aliasing::Always};
  return {rule, Aliasing::None, true};
}

std::function<std::optional<std::string>(const std::string&)>& decomposer() {
  static std::function<std::optional<std::string>(const std::string&)> function;
  return function;
}

bool imports_operator(std::string_view name) { return find_rule(name).rule != nullptr; }

std::vector<std::string> imported_operators() {
  std::vector<std::string> names;
  for (const auto& [name, rule] : rule_table()) names.push_back(name);
  return names;
}

}  // namespace kiln
