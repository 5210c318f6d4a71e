#pragma once

#include <functional>

#include "formats/executorch/program.h"
#include "ir/module.h"

// A module's way to an ExecuTorch program: lowered graph, edge operators, partition and memory plan.
namespace kiln::executorch {

struct Options {
  bool delegates = true;
  bool plans_inputs = true;
  bool plans_outputs = true;
  /// Is told of each method's stages as they end.
  std::function<void(const std::string& stage, const std::function<std::string()>& describe)> on_stage;
};

/// Throws UnsupportedError with all that the format or the runtime cannot express.
pte::Program translate(Module module, const Options& options);

}  // namespace kiln::executorch
