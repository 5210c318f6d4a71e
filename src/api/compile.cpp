#include "kiln/compile.h"

#include <algorithm>

#include "api/importing.h"
#include "api/program_parts.h"
#include "api/trainer_parts.h"
#include "autodiff/update.h"
#include "core/elements.h"
#include "formats/kiln_file.h"
#include "import/exported.h"

namespace kiln {
namespace {

using detail::import_file;
using detail::import_methods;
using detail::observer_for;

Program program_of(Module module, const CompileOptions& options) {
  Program program = detail::finish_for_inference(std::move(module), options.run, observer_for(options));
  if (options.on_stage) options.on_stage("plan", [text = program.plan_text()] { return text; });
  return program;
}

// A graph that draws no random numbers and writes no state is the same in either mode.
void add_evaluation_methods(Module& module) {
  if (module.methods.size() > 1 || !module.methods[0].graph.state_writes.empty()) return;
  for (const char* name : {"evaluate", "predict"}) {
    module.methods.push_back(module.methods[0]);
    module.methods.back().name = name;
  }
}

Trainer trainer_of(Module module, const TrainingOptions& training, const CompileOptions& options) {
  if (training.same_in_both_modes) add_evaluation_methods(module);
  for (auto& [name, entry] : module.state) {
    std::erase_if(entry.keys, [](const std::string& key) { return key.starts_with(kLossPrefix); });
  }
  for (const auto& [key, value] : training.optimizer_state) {
    const auto& [parameter, role] = key;
    module.state[optimizer_state_name(role, parameter)].value = value.clone();
  }
  for (size_t group = 0; group < training.updates_so_far.size(); ++group) {
    module.state[update_count_name(group)].value =
        tensor_of<int64_t>(DType::Int64, {}, {training.updates_so_far[group]});
  }
  return detail::make_trainer({std::move(module), training.optimizer}, options.run, observer_for(options));
}

}  // namespace

Program compile(const std::vector<ExportedMethod>& methods, const CompileOptions& options) {
  return program_of(import_methods(methods, options), options);
}

Program compile_file(const std::string& path, const CompileOptions& options) {
  Module module = import_file(path, options);
  if (kind_of_file(path) != FileKind::Kiln) return program_of(std::move(module), options);
  if (detail::is_checkpoint(module)) return program_of(detail::prediction_module(std::move(module)), options);
  return detail::make_program(std::move(module), options.run);
}

Trainer compile_training(const std::vector<ExportedMethod>& methods, const TrainingOptions& training,
                         const CompileOptions& options) {
  return trainer_of(import_methods(methods, options), training, options);
}

Trainer compile_training_file(const std::string& path, const TrainingOptions& training, const CompileOptions& options) {
  Module module = import_file(path, options);
  if (kind_of_file(path) == FileKind::Kiln) {
    module = detail::to_checkpoint(std::move(module), path).module;
    std::erase_if(module.state, [](const auto& entry) { return is_optimizer_state(entry.first); });
    return trainer_of(std::move(module), training, options);
  }

  module.methods[0].name = "step";
  add_evaluation_methods(module);
  return trainer_of(std::move(module), training, options);
}

std::vector<std::string> supported_operators() { return imported_operators(); }

}  // namespace kiln
