#include "import/rules.h"

#include <map>
#include <set>
#include <sstream>

#include "import/pt2/exported.h"

namespace kiln {
namespace {

using RuleTable = std::map<std::string, const ImportRule*, std::less<>>;

RuleTable table_of(std::initializer_list<aten::Rules> families) {
  RuleTable rules;
  for (aten::Rules family : families) {
    for (const ImportRule& rule : family) {
      std::istringstream names{std::string(rule.operators)};
      for (std::string name; names >> name;) rules[full_name(name)] = &rule;
    }
  }
  return rules;
}

const RuleTable& rule_table(bool for_complex) {
  using namespace aten;  // NOLINT(google-build-using-namespace)
  static const RuleTable real = table_of(
      {arithmetic_rules(),       activation_rules(), view_rules(),        creation_rules(),      indexing_rules(),
       reduction_rules(),        matmul_rules(),     convolution_rules(), normalization_rules(), loss_rules(),
       random_rules(),           selection_rules(),  scattering_rules(),  sort_rules(),          special_rules(),
       sampling_rules(),         recurrent_rules(),  linalg_rules(),      gradient_rules(),      fourier_rules(),
       resampling_rules(),       attention_rules(),  pooling_rules(),     ctc_rules(),           quantization_rules(),
       fake_quantization_rules()});
  static const RuleTable complex = table_of({complex_rules(), fourier_rules()});
  return for_complex ? complex : real;
}

}  // namespace

std::string full_name(std::string name) {
  if (name.find('.') == std::string::npos) name += ".default";
  const size_t colons = name.find("::");
  return colons == std::string::npos ? "aten." + name : name.replace(colons, 2, ".");
}

FoundRule find_rule(std::string_view name, bool for_complex) {
  const auto rule_named = [&table = rule_table(for_complex)](std::string_view wanted) {
    const auto found = table.find(wanted);
    return found == table.end() ? nullptr : found->second;
  };
  if (const ImportRule* rule = rule_named(name)) return {rule, rule->aliasing};
  const size_t dot = std::min(name.rfind('.'), name.size());
  const std::string base(name.substr(0, dot));
  const std::string overload(name.substr(dot));
  if (overload.ends_with("_out")) return {rule_named(name.substr(0, name.size() - 4)), Aliasing::None, true};
  if (overload == ".out") {
    const ImportRule* rule = rule_named(base + ".default");
    return {rule != nullptr ? rule : rule_named(base + ".Tensor"), Aliasing::None, true};
  }
  if (base.ends_with("_copy")) return {rule_named(base.substr(0, base.size() - 5) + overload)};
  if (base.starts_with("aten.__i")) return {rule_named("aten.__" + base.substr(8) + overload), Aliasing::None, true};
  const ImportRule* rule = base.ends_with('_') ? rule_named(base.substr(0, base.size() - 1) + overload) : nullptr;
  // `unsqueeze_` and its kind change only how the storage is seen.
  if (rule != nullptr && (rule->aliasing == Aliasing::Always || rule->aliasing == Aliasing::OfStorage))
    return {rule, rule->aliasing};
  return {rule, Aliasing::None, true};
}

std::function<std::optional<std::string>(const std::string&)>& decomposer() {
  static std::function<std::optional<std::string>(const std::string&)> function;
  return function;
}

std::vector<std::string> imported_operators() {
  std::set<std::string> names{"aten._assert_async.default",
                              "aten._assert_async.msg",
                              "aten._assert_scalar.default",
                              "aten._local_scalar_dense.default",
                              "aten.item.default",
                              "aten.sym_is_contiguous.default",
                              "aten.sym_numel.default",
                              "aten.sym_size.int",
                              "aten.sym_storage_offset.default",
                              "aten.sym_stride.int"};  // see numbers.cpp
  for (bool for_complex : {false, true}) {
    for (const auto& [name, rule] : rule_table(for_complex)) names.insert(name);
  }
  return {names.begin(), names.end()};
}

}  // namespace kiln
