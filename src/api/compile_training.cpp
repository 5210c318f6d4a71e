#include <algorithm>

#include "api/classifier.h"
#include "api/importing.h"
#include "api/memory_limit.h"
#include "api/program_parts.h"
#include "api/trainer_parts.h"
#include "autodiff/update.h"
#include "core/cores.h"
#include "core/elements.h"
#include "passes/adapters.h"

namespace kiln {
namespace {

// A graph that draws no random numbers and writes no state is the same in either mode.
void add_other_methods(Module& module, const TrainingOptions& training) {
  require<InputError>(module.methods.size() == 1, "Only a model with one method can be trained, but this has {}.",
                      module.methods.size());
  const Method model = module.methods[0];
  const bool wraps = training.loss == AddedLoss::CrossEntropy ||
                     (training.loss == AddedLoss::ClassifyIfScores && detail::is_classifier(model));
  const Method step = wraps ? detail::with_cross_entropy(model, training.loss == AddedLoss::ClassifyIfScores) : model;
  const auto add = [&](const char* name, const Method& method) { module.methods.emplace_back(method).name = name; };
  module.methods.clear();
  add("step", step);
  if (!model.graph.state_writes.empty()) return;
  add("evaluate", step);
  add("predict", model);
}

// A checkpoint whose frozen weights are integers stays at their precision.
void apply_precision(Module& module, Precision precision, const RunOptions& options) {
  if (const Precision present = detail::precision_of(module); info(detail::format_of(present)).is_integer()) {
    require<InputError>(precision == present || precision == Precision::Float32,
                        "The frozen weights are already {}. Compile the model itself for another precision.",
                        name_of(present));
    return;
  }
  detail::set_precision(module, precision);
  const Format format = detail::format_of(precision);
  const auto is_adapted = [](const Method& method) { return has_adapters(method.graph); };
  if (format == Format::Float32 || (!info(format).is_integer() && std::ranges::none_of(module.methods, is_adapted)))
    return;
  const ThreadPool pool(options.threads == 0 ? default_thread_count() : options.threads);
  require<UnsupportedError>(detail::narrow_frozen_weights(module, format, pool) > 0 || !info(format).is_integer(),
                            "{} is for inference and for frozen weights, and no layer of this model is frozen. Freeze "
                            "some or add adapters, or train in fp32 or bf16 and reduce the trained program.",
                            name_of(precision));
}

// The methods for `generate` may reach the weights by other names, and bring a cache that a trainer never fills.
void set_aside_other_methods(Module& module, const std::vector<ExportedMethod>& methods) {
  const auto is_own = [&](const std::string& key) {
    for (size_t i = 0; i < methods.size(); ++i) {
      if (detail::is_trainers_own(module.methods[i]) && methods[i].weights.contains(key)) return true;
    }
    return false;
  };
  if (std::ranges::all_of(module.methods, detail::is_trainers_own)) return;
  for (auto& [name, entry] : module.state) {
    std::erase_if(entry.keys, std::not_fn(is_own));
    if (entry.keys.empty() && is_uniform(entry.value))
      entry.value = filled(entry.value.dtype(), entry.value.shape(), entry.value.bytes());
  }
}

Trainer trainer_of(Module module, const TrainingOptions& training, const CompileOptions& options) {
  apply_precision(module, training.precision, options.run);
  for (auto& [name, entry] : module.state) {
    std::erase_if(entry.keys, [](const std::string& key) { return key.starts_with(kLossPrefix); });
  }
  detail::set_optimizer_state(module.state, training.optimizer_state);
  detail::Checkpoint checkpoint{std::move(module), training.optimizer};
  if (training.memory_limit) detail::limit_memory(checkpoint, training, options.run);
  return detail::make_trainer(std::move(checkpoint), options.run, detail::observer_for(options), true);
}

}  // namespace

Trainer compile_training(const std::vector<ExportedMethod>& methods, const TrainingOptions& training,
                         const CompileOptions& options) {
  Module module = detail::import_methods(methods, options);
  if (training.same_in_both_modes) add_other_methods(module, training);
  set_aside_other_methods(module, methods);
  return trainer_of(std::move(module), training, options);
}

Trainer compile_training_file(const std::string& path, const TrainingOptions& training, const CompileOptions& options) {
  Module module = detail::import_file(path, options);
  if (detail::is_checkpoint(module)) {
    require<InputError>(training.loss != AddedLoss::CrossEntropy, "'{}' is a checkpoint, and has its own loss.", path);
    module = detail::to_checkpoint(std::move(module), path).module;
    std::erase_if(module.state, [](const auto& entry) { return is_optimizer_state(entry.first); });
  } else {
    require<FileError>(std::ranges::any_of(module.state, [](const auto& entry) { return entry.second.requires_grad; }),
                       "'{}' has no trainable parameters. A program for inference has them folded into constants: "
                       "compile the model itself for training.",
                       path);
    add_other_methods(module, training);
  }
  return trainer_of(std::move(module), training, options);
}

}  // namespace kiln
