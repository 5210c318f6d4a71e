#include "kiln/model.h"

#include "api/checkpoint.h"
#include "api/classifier.h"
#include "api/importing.h"
#include "api/program_parts.h"
#include "autodiff/backward.h"
#include "autodiff/training.h"
#include "core/elements.h"
#include "ir/printer.h"
#include "passes/integer_regions.h"

namespace kiln {
namespace {

const std::string kLearningRate = "kiln:learning_rate";

Model model_of(Module module) { return Model(std::make_shared<const Module>(std::move(module))); }

Model optimized(Module module, const CompileOptions& options) {
  optimize(module, detail::observer_for(options));
  return model_of(std::move(module));
}

Module step_of(Module module) {
  std::erase_if(module.methods, [](const Method& method) { return method.name != "step"; });
  std::erase_if(module.state, [](const auto& entry) { return is_optimizer_state(entry.first); });
  for (Method& method : module.methods) method.name = "forward";
  return module;
}

// Puts constants in place of the step's last input, bar the learning rates, which a schedule must be able to change.
void fix_settings(Method& step, const Optimizer& optimizer, State& state) {
  std::vector<double> rates;
  for (const ParameterGroup& group : optimizer.groups) rates.push_back(group.learning_rate);
  state[kLearningRate].value = tensor_of(DType::Float32, {std::ssize(rates)}, rates);
  Graph graph;
  graph.symbols = step.graph.symbols;
  graph.guards = step.graph.guards;
  std::vector<Value> moved;
  for (const Node& node : step.graph.nodes()) {
    graph.origin = node.origin;
    if (std::ssize(moved) == step.graph.inputs().back()) {
      const Value rate = cast(graph.read_state(kLearningRate, {DType::Float32, {std::ssize(rates)}}), DType::Float64);
      moved.push_back(update_slice(constant(graph, optimizer_settings(optimizer)), unsqueeze(rate, 1), 1, 0));
      continue;
    }
    std::vector<Value> operands;
    for (NodeId id : node.operands) operands.push_back(moved[id]);
    moved.push_back(graph.add(node.op, operands, node.attributes));
  }
  for (NodeId id : step.graph.outputs) graph.outputs.push_back(moved[id].id());
  for (const auto& [name, id] : step.graph.state_writes) graph.state_writes[name] = moved[id].id();
  for (const auto& [index, id] : step.graph.input_writes) graph.input_writes[index] = moved[id].id();
  step.graph = std::move(graph);
  step.input_names.pop_back();
}

}  // namespace

Model::Model(const Program& program) : Model(model_of(detail::module_of(program))) {}

Model Model::from_methods(const std::vector<ExportedMethod>& methods, const CompileOptions& options,
                          const std::shared_ptr<void>& owner) {
  return model_of(detail::import_methods(methods, options, owner));
}

Model Model::from_file(const std::string& path, bool for_training, const CompileOptions& options) {
  Module module = detail::import_file(path, options);
  if (!detail::is_checkpoint(module)) return model_of(std::move(module));
  // Only integers are a precision of a checkpoint's weights. The others say how it multiplies.
  if (!info(detail::format_of(detail::precision_of(module))).is_integer())
    detail::set_precision(module, Precision::Float32);
  return model_of(for_training ? step_of(detail::to_checkpoint(std::move(module), path).module)
                               : detail::prediction_module(std::move(module)));
}

Model Model::with_loss(AddedLoss loss) const {
  Module module = *module_;
  for (Method& method : module.methods) {
    if (loss == AddedLoss::CrossEntropy || (loss == AddedLoss::ClassifyIfScores && detail::is_classifier(method))) {
      method = detail::with_cross_entropy(method, loss == AddedLoss::ClassifyIfScores);
    }
  }
  return model_of(std::move(module));
}

Model Model::for_inference(const CompileOptions& options) const {
  // It was optimised before it was calibrated, and folding now would leave its ranges stale.
  return has_ranges(*module_) ? *this : optimized(freeze(*module_), options);
}

Model Model::with_gradients(const CompileOptions& options) const {
  Module module = *module_;
  std::set<std::string> trained;
  for (Method& method : module.methods) {
    method.graph = expand_composites(method.graph, has_gradient_rule);
    method = joint_method(method, module.state);
    trained.insert(method.output_names.end() - method.gradient_count, method.output_names.end());
  }
  detail::observer_for(options)("differentiate", module);
  return optimized(freeze(std::move(module), trained), options);
}

Model Model::with_optimizer(const TrainingOptions& training, const CompileOptions& options) const {
  detail::validate(training.optimizer);
  require<UnsupportedError>(training.optimizer.accumulation_steps == 1,
                            "An exported step cannot accumulate gradients. Export it without an optimiser.");
  require<InputError>(module_->methods.size() == 1, "An optimiser needs a model with one method, but this has {}.",
                      module_->methods.size());
  Module module = *module_;
  detail::set_optimizer_state(module.state, training.optimizer_state);
  Method& method = module.methods[0];
  method.graph = expand_composites(method.graph, has_gradient_rule);
  method = training_step(method, training.optimizer, module.state);
  method.name = module_->methods[0].name;
  fix_settings(method, training.optimizer, module.state);
  detail::observer_for(options)("differentiate", module);
  return optimized(freeze(std::move(module), {kLearningRate}), options);
}

Program Model::to_program(const RunOptions& options) const {
  Program program = detail::make_program(*module_, options);
  program.keep_seed();  // it stands for the exported files, which hold that seed
  return program;
}

std::vector<MethodSpec> Model::methods() const {
  std::vector<MethodSpec> specs;
  for (const Method& method : module_->methods) specs.push_back(detail::describe(method));
  return specs;
}

std::map<std::string, Tensor> Model::state() const {
  std::map<std::string, Tensor> values;
  for (const auto& [name, entry] : module_->state) values[name] = entry.value.clone();
  return values;
}

std::string Model::graph_text() const { return to_text(*module_); }

}  // namespace kiln
