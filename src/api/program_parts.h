#pragma once

#include <mutex>

#include "api/seeds.h"
#include "engine/engine.h"
#include "kiln/model.h"
#include "kiln/precision.h"
#include "passes/passes.h"

namespace kiln::detail {

struct ProgramParts {
  std::shared_ptr<const engine::Engine> engine;
  RunOptions options;
  /// Compacted.
  State initial_state;
  std::mutex state_mutex;
  engine::StateValues state;
  uint64_t state_version = 0;
  SeedDrawer seed;
  std::recursive_mutex generation_mutex;

  static ProgramParts& of(const Program& program) { return *program.parts_; }
};

/// On the CPU, at the module's own precision.
std::unique_ptr<const engine::Engine> make_engine(Module module, const RunOptions& options);
/// Of the weights.
Format format_of(Precision precision);
Precision precision_of(const Module& module);
void set_precision(Module& module, Precision precision);

Program make_program(Module module, const RunOptions& options);
/// With the state as it is now.
Module module_of(const Program& program);
MethodSpec describe(const Method& method);
std::vector<ProfileStep> describe(const std::vector<engine::StepTime>& times);

/// Freezes the weights that nothing writes, optimises, and makes the program.
Program finish_for_inference(Module module, const RunOptions& options, const StageObserver& observer = {});

/// Throws InputError for a key that is Kiln's own.
void check_metadata_key(const std::string& key);

}  // namespace kiln::detail
