#include "export/executorch/executorch.h"

#include "core/integers.h"
#include "export/executorch/calling.h"
#include "export/executorch/llm_runner.h"
#include "export/executorch/translator.h"
#include "formats/executorch/listing.h"
#include "formats/json.h"
#include "ir/printer.h"

namespace kiln::executorch {
namespace {

std::span<const std::string> trained_by(const Method& method) {
  return std::span(method.output_names).last(method.gradient_count);
}

StateLayout lay_out_state(const Module& module) {
  StateLayout layout{.bytes = kAlignment};
  for (const Method& method : module.methods) {
    std::set<std::string> names(trained_by(method).begin(), trained_by(method).end());
    for (const auto& [name, id] : method.graph.state_writes) names.insert(name);
    for (const Node& node : method.graph.nodes()) {
      if (node.op == Op::State) names.insert(node.attributes.text("name"));
    }
    for (const std::string& name : names) {
      if (layout.offsets.try_emplace(name, layout.bytes).second) {
        layout.bytes += round_up(module.state.at(name).value.byte_size(), kAlignment);
      } else {
        layout.shared.insert(name);
      }
    }
  }
  return layout;
}

pte::Method returning(std::string name, std::vector<pte::Value> values) {
  pte::Method method{.name = std::move(name), .values = std::move(values)};
  for (int id = 0; id < std::ssize(method.values); ++id) method.outputs.push_back(id);
  return method;
}

// The outputs are the results, the gradients and then the parameters, and these methods tell which are which.
void describe_training(const Method& method, pte::Program& program) {
  const int64_t parameters = std::ssize(program.methods.back().outputs) - method.gradient_count;
  const auto add = [&](std::string_view prefix, std::vector<pte::Value> values) {
    program.methods.push_back(returning(std::string(prefix) + method.name, std::move(values)));
  };
  add(pte::kGradientsPrefix, {parameters - method.gradient_count});
  add(pte::kParametersPrefix, {parameters});
  add(pte::kNamesPrefix, {trained_by(method).begin(), trained_by(method).end()});
}

pte::Method translate_method(Method method, const State& state, const StateLayout& layout, const Options& options) {
  const auto finished = [&](const std::string& stage, const std::function<std::string()>& describe) {
    if (options.on_stage) options.on_stage(method.name + "_" + stage, describe);
  };
  const Lowering lowering{options.delegates, exporting::trains(method, state)};
  Refusals refusals("ExecuTorch");
  method.graph = lower_method(std::move(method.graph), lowering, refusals);
  finished("lowered", [&] { return to_text(method); });
  const EdgeMethod edge = Translator(state, layout, lowering, refusals).translate(method, options);
  refusals.throw_if_any();
  check(edge);
  finished("edge", [&] { return to_text(edge); });
  pte::Method result = partition(edge);
  result.name = method.name;
  finished("partition", [&] { return to_text(result); });
  plan_memory(result, edge);
  if (!layout.offsets.empty()) result.arena_bytes.push_back((layout.shared.empty() ? layout.bytes : 0) + kAlignment);
  result.argument_nesting = arguments_of(method).nesting;
  result.result_nesting = results_of(method).nesting;
  finished("memory", [&] { return to_text(result); });
  return result;
}

}  // namespace

pte::Program translate(Module module, const Options& options) {
  std::map<std::string, std::vector<pte::Value>> constants;
  if (suits_llm_runner(module)) constants = adapt_to_llm_runner(module);
  if (module.metadata.contains("generation"))
    constants[std::string(pte::kMetadataMethod)] = {write_json(module.metadata)};
  const StateLayout layout = lay_out_state(module);
  pte::Program program;
  for (const Method& method : module.methods) {
    require<InputError>(!method.name.starts_with(pte::kSharedStateMethod) && method.name != pte::kMetadataMethod,
                        "A method for ExecuTorch cannot be called '{}'.", method.name);
    program.methods.push_back(translate_method(method, module.state, layout, options));
    if (method.gradient_count > 0) describe_training(method, program);
  }
  for (auto& [name, values] : constants) program.methods.push_back(returning(name, std::move(values)));
  if (!layout.shared.empty()) {
    program.methods.push_back(returning(std::string(pte::kSharedStateMethod), {true}));
    program.methods.back().arena_bytes = {kAlignment, layout.bytes + kAlignment};
  }
  return program;
}

}  // namespace kiln::executorch
