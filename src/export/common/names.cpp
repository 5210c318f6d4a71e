#include "export/common/names.h"

namespace kiln::exporting {

std::string Names::distinct(const std::string& wanted) {
  std::string name = wanted.empty() ? "unnamed" : wanted;
  for (int number = 1; !taken_.insert(name).second; ++number) name = message("{}_{}", wanted, number);
  return name;
}

std::vector<std::string> result_names(const Method& method) {
  std::vector<std::string> names = method.output_names;
  for (auto name = names.end() - method.gradient_count; name != names.end(); ++name) *name = "grad." + *name;
  for (const auto& [index, id] : method.graph.input_writes) names.push_back("new." + method.input_names[index]);
  return names;
}

}  // namespace kiln::exporting
