#include "api/checkpoint.h"

#include <algorithm>
#include <cmath>

#include "autodiff/update.h"
#include "formats/json.h"
#include "passes/adapters.h"
#include "passes/passes.h"

namespace kiln {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ParameterGroup, parameters, learning_rate, weight_decay, maximize,
                                                momentum, dampening, nesterov, beta1, beta2, epsilon, amsgrad,
                                                decoupled_weight_decay)

namespace detail {
namespace {

const std::string kTrainingKey = "kiln:training";
// In the order of `OptimizerKind`.
constexpr std::string_view kKindNames[] = {"sgd", "adam", "external"};

}  // namespace

std::string name_in(const State& state, const std::string& key) {
  if (state.contains(key)) return key;
  for (const auto& [name, entry] : state) {
    if (std::ranges::count(entry.keys, key) > 0) return name;
  }
  fail<InputError>("The model has no parameter '{}'.", key);
}

void validate(const Optimizer& optimizer) {
  const auto check = [](std::string_view name, double value, double limit = HUGE_VAL) {
    require<InputError>(value >= 0 && value < limit, "The optimiser's {} is {}, but must be at least 0 and below {}.",
                        name, value, limit);
  };
  require<InputError>(!optimizer.groups.empty(), "The optimiser has no parameter group.");
  require<InputError>(optimizer.accumulation_steps >= 1, "accumulation_steps is {}, but must be at least 1.",
                      optimizer.accumulation_steps);
  check("largest gradient norm", optimizer.max_gradient_norm);
  for (const ParameterGroup& group : optimizer.groups) {
    check("learning rate", group.learning_rate);
    check("weight decay", group.weight_decay);
    check("momentum", group.momentum);
    check("dampening", group.dampening);
    check("first beta", group.beta1, 1);
    check("second beta", group.beta2, 1);
    check("epsilon", group.epsilon);
  }
}

void set_optimizer_state(State& state, const OptimizerState& values) {
  std::erase_if(state, [](const auto& entry) {
    return is_optimizer_state(entry.first) && role_and_parameter(entry.first).first != "gradient";
  });
  for (const auto& [key, value] : values) {
    const auto& [parameter, role] = key;
    state[optimizer_state_name(role, name_in(state, parameter))].value = value.clone();
  }
}

bool is_checkpoint(const Module& module) { return module.metadata.contains(kTrainingKey); }

Module to_module(Checkpoint checkpoint) {
  const Optimizer& optimizer = checkpoint.optimizer;
  Json json{{"kind", kKindNames[static_cast<int>(optimizer.kind)]},
            {"groups", optimizer.groups},
            {"max_gradient_norm", optimizer.max_gradient_norm},
            {"accumulation_steps", optimizer.accumulation_steps},
            {"accumulated", checkpoint.accumulated}};
  if (checkpoint.steps) json["steps"] = *checkpoint.steps;
  checkpoint.module.metadata[kTrainingKey] = write_json(json);
  return std::move(checkpoint.module);
}

Checkpoint to_checkpoint(Module module, const std::string& path) {
  require<FileError>(is_checkpoint(module),
                     "'{}' is a program for inference, not a checkpoint. Compile the model for training.", path);
  try {
    const Json json = parse_json(module.metadata.extract(kTrainingKey).mapped());
    const auto kind = json.at("kind").get<std::string>();
    const auto* known = std::ranges::find(kKindNames, kind);
    require(known != std::end(kKindNames), "this release of Kiln has no optimiser '{}'", kind);
    const Optimizer optimizer{static_cast<OptimizerKind>(known - kKindNames),
                              json.at("groups").get<std::vector<ParameterGroup>>(), json.at("max_gradient_norm"),
                              json.at("accumulation_steps")};
    validate(optimizer);
    const auto accumulated = json.at("accumulated").get<int64_t>();
    require(accumulated >= 0 && accumulated < optimizer.accumulation_steps, "it has {} steps waiting for an update",
            accumulated);
    const auto steps = json.contains("steps") ? std::optional(json.at("steps").get<int64_t>()) : std::nullopt;
    require(steps.value_or(0) >= 0 && steps.value_or(0) < int64_t{1} << 53, "its count of steps is out of range");
    return {std::move(module), optimizer, accumulated, steps};
  } catch (const std::exception& error) {
    fail<FileError>("Cannot load '{}': {}", path, error.what());
  }
}

Module prediction_module(Module module) {
  std::erase_if(module.methods,
                [](const Method& method) { return is_trainers_own(method) && method.name != "predict"; });
  const auto predict = std::ranges::find(module.methods, "predict", &Method::name);
  require<InputError>(
      predict != module.methods.end(),
      "This trainer has no graph for evaluation mode. Load its state_dict() into the model, and compile that.");
  predict->name = "forward";
  module.metadata.erase(kTrainingKey);
  if (!has_adapters(predict->graph)) return module;
  module = freeze(std::move(module));
  merge_adapters(module);
  return module;
}

}  // namespace detail
}  // namespace kiln
