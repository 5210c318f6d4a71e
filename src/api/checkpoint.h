#pragma once

#include <optional>

#include "ir/module.h"
#include "kiln/optimizer.h"

namespace kiln::detail {

/// All that a trainer is. Its methods are forward passes alone: "step" in training mode, and "evaluate" and
/// "predict" in evaluation mode. The backward pass is derived each time, so files do not depend on how.
/// Any other method, such as a language model's "decode", only goes on to the program.
struct Checkpoint {
  Module module;
  Optimizer optimizer;
  /// Steps whose gradients have been added up since the last update.
  int64_t accumulated = 0;
  /// All the steps taken. Unknown if they began in a file that kept no count.
  std::optional<int64_t> steps = 0;
};

inline bool is_trainers_own(const Method& method) {
  return method.name == "step" || method.name == "evaluate" || method.name == "predict";
}

/// Throws InputError for settings that PyTorch would refuse too.
void validate(const Optimizer& optimizer);

/// Tied parameters have several keys in PyTorch, and one name here. Throws InputError.
std::string name_in(const State& state, const std::string& key);

/// Replaces the optimiser's tensors in `state` with copies of these. Gradients that wait for an update stay.
void set_optimizer_state(State& state, const OptimizerState& values);

// In a file, the optimiser is an entry of the module's metadata.
bool is_checkpoint(const Module& module);
Module to_module(Checkpoint checkpoint);
Checkpoint to_checkpoint(Module module, const std::string& path);

/// The module whose `forward` is the checkpoint's "predict", with adapters merged.
Module prediction_module(Module module);

}  // namespace kiln::detail
