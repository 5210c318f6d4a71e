#include <cmath>

#include "api/program_parts.h"

namespace kiln::detail {
namespace {

DynamicSize describe(const Dim& size) {
  if (size.is_constant()) return {"", size.constant(), size.constant()};
  constexpr double kLargest = 0x1p62;
  const Dim::Interval bounds = size.bounds();
  return {to_text(size), bounds.min > 0 ? static_cast<int64_t>(std::min(bounds.min, kLargest)) : 0,
          std::fabs(bounds.max) < kLargest ? std::optional(static_cast<int64_t>(bounds.max)) : std::nullopt};
}

std::vector<TensorSpec> describe(const Graph& graph, const std::vector<NodeId>& ids,
                                 const std::vector<std::string>& names) {
  std::vector<TensorSpec> specs;
  for (size_t i = 0; i < ids.size(); ++i) {
    TensorSpec& spec = specs.emplace_back(TensorSpec{names[i], graph[ids[i]].type.dtype, {}});
    for (const Dim& size : graph[ids[i]].type.shape) spec.shape.push_back(describe(size));
  }
  return specs;
}

}  // namespace

MethodSpec describe(const Method& method) {
  const Graph& graph = method.graph;
  MethodSpec spec{.name = method.name,
                  .inputs = describe(graph, graph.inputs(), method.input_names),
                  .outputs = describe(graph, graph.outputs, method.output_names),
                  .structure = method.structure,
                  .gradient_count = method.gradient_count};
  for (int i = 0; i < std::ssize(graph.symbols); ++i) {
    if (!graph.symbols[i].from_data) spec.sizes.push_back(describe(Dim::symbol(i, graph.symbols[i])));
  }
  for (const auto& [index, id] : graph.input_writes) spec.changed_inputs.push_back(index);
  for (const Node& node : graph.nodes()) {
    if (!has_trait(node.op, Trait::Leaf)) ++spec.operators[to_text(node.op)];
  }
  return spec;
}

std::vector<ProfileStep> describe(const std::vector<engine::StepTime>& times) {
  std::vector<ProfileStep> steps;
  steps.reserve(times.size());
  for (const engine::StepTime& time : times) {
    steps.push_back(
        {time.step->origin->module, time.step->operators, time.kernel, time.shape, time.flops, time.seconds});
  }
  return steps;
}

}  // namespace kiln::detail
