#include <algorithm>
#include <set>

#include "ir/builder.h"
#include "ir/rewrite.h"
#include "ir/verifier.h"
#include "passes/imported_quantization.h"
#include "passes/passes.h"

namespace kiln {

Module freeze(Module module, const std::set<std::string>& variables) {
  std::set<std::string> written = variables;
  for (const Method& method : module.methods) {
    for (const auto& [name, id] : method.graph.state_writes) written.insert(name);
  }
  for (Method& method : module.methods) {
    method.graph = rewrite(method.graph, [&](const Rewriting& at) -> std::optional<Value> {
      if (at.node.op != Op::State || written.contains(at.node.attributes.text("name"))) return std::nullopt;
      return constant(at.graph, module.state.at(at.node.attributes.text("name")).value);
    });
  }
  std::erase_if(module.state, [&](const auto& entry) { return !written.contains(entry.first); });
  return module;
}

Graph expand_composites(const Graph& graph, const std::function<bool(const Node&)>& keep) {
  const auto expands = [&](const Node& node) { return info(node.op).expand != nullptr && !keep(node); };
  Graph result = remove_dead_nodes(graph);
  while (std::ranges::any_of(result.nodes(), expands)) {
    result = rewrite(result, [&](const Rewriting& at) -> std::optional<Value> {
      if (!expands(at.node)) return std::nullopt;
      return info(at.node.op).expand(at.operands, at.node.attributes);
    });
  }
  return result;
}

void optimize(Module& module, const StageObserver& observer) {
  const auto stage = [&](std::string_view name, std::initializer_list<Graph (*)(const Graph&)> passes) {
    for (Method& method : module.methods) {
      for (const auto pass : passes) method.graph = remove_dead_nodes(pass(method.graph));
    }
    verify(module);
    if (observer) observer(name, module);
  };
  stage("simplify", {simplify, merge_duplicates});
  settle_quantization(module);
  stage("fold-constants", {fold_constants});
  const auto hoist = [](const Graph& graph) { return hoist_over_views(graph, false); };
  stage("fold-scales", {hoist, fold_constants, fold_scales, fold_constants});
  stage("narrow", {narrow_to_slices});
  stage("merge-duplicates", {simplify, merge_duplicates});
}

}  // namespace kiln
