#include "kiln/compile.h"

#include <algorithm>

#include "api/program_parts.h"
#include "api/trainer_parts.h"
#include "autodiff/update.h"
#include "core/elements.h"
#include "formats/kiln_file.h"
#include "import/exported.h"
#include "ir/printer.h"

namespace kiln {
namespace {

StageObserver observer_for(const CompileOptions& options) {
  return [&options](std::string_view stage, const Module& module) {
    if (options.on_stage) options.on_stage(std::string(stage), [&] { return to_text(module); });
  };
}

Module with_metadata(Module module, const CompileOptions& options) {
  for (const auto& [key, value] : options.metadata) {
    detail::check_metadata_key(key);
    module.metadata[key] = value;
  }
  return module;
}

Module import_sources(const std::vector<ExportedSource>& sources, const CompileOptions& options) {
  detail::settings_for(options.run);  // refuse a bad setting before the long work
  Module module = with_metadata(import_exported(sources, options.seed), options);
  observer_for(options)("import", module);
  return module;
}

ExportedWeight checked(const std::string& name, const BorrowedWeight& weight) {
  require<InputError>(weight.strides.size() == weight.shape.size(), "The weight '{}' needs one stride for each axis.",
                      name);
  return {weight.dtype, weight.shape, weight.strides, static_cast<const std::byte*>(weight.data), nullptr};
}

Module import_methods(const std::vector<ExportedMethod>& methods, const CompileOptions& options) {
  std::vector<ExportedSource> sources;
  for (const ExportedMethod& method : methods) {
    sources.push_back({method.name, method.json, {}, method.symbol_names, method.positional_parameters});
    for (const auto& [name, weight] : method.weights) sources.back().weights[name] = checked(name, weight);
  }
  return import_sources(sources, options);
}

Module import_pt2(const std::string& path, const CompileOptions& options) {
  require<FileError>(kind_of_file(path) == FileKind::Zip,
                     "'{}' is not a .pt2 or .kiln file. Make one with torch.export.save or Program.save.", path);
  try {
    return import_sources({read_pt2(path)}, options);
  } catch (const CaptureError& error) {
    fail<FileError>("'{}' is damaged. {}", path, error.what());
  }
}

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
  if (kind_of_file(path) != FileKind::Kiln) return program_of(import_pt2(path, options), options);
  Module module = with_metadata(load_kiln_file(path), options);
  observer_for(options)("load", module);
  if (detail::is_checkpoint(module)) return program_of(detail::prediction_module(std::move(module)), options);
  return detail::make_program(std::move(module), options.run);
}

Trainer compile_training(const std::vector<ExportedMethod>& methods, const TrainingOptions& training,
                         const CompileOptions& options) {
  return trainer_of(import_methods(methods, options), training, options);
}

Trainer compile_training_file(const std::string& path, const TrainingOptions& training, const CompileOptions& options) {
  if (kind_of_file(path) == FileKind::Kiln) {
    Module module = with_metadata(detail::to_checkpoint(load_kiln_file(path), path).module, options);
    std::erase_if(module.state, [](const auto& entry) { return is_optimizer_state(entry.first); });
    return trainer_of(std::move(module), training, options);
  }
  Module module = import_pt2(path, options);
  module.methods[0].name = "step";
  add_evaluation_methods(module);
  return trainer_of(std::move(module), training, options);
}

std::vector<std::string> supported_operators() { return imported_operators(); }

}  // namespace kiln
