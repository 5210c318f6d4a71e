#pragma once

#include <mutex>

#include "engine/engine.h"
#include "kiln/program.h"

namespace kiln::detail {

struct ProgramParts {
  std::shared_ptr<const engine::Engine> engine;
  State initial_state;
  std::mutex state_mutex;
  engine::StateValues state;
};

engine::Settings settings_for(const RunOptions& options);
Program make_program(Module module, const RunOptions& options);
MethodSpec describe(const Method& method);
std::vector<ProfileStep> describe(const std::vector<engine::StepTime>& times);

/// Writes the engine's module with this state.
void save_module(const engine::Engine& engine, State state, const std::string& path);

}  // namespace kiln::detail
