#pragma once

#include "kiln/model.h"

// ExecuTorch's .pte files. `compile_file` also reads them.
namespace kiln {

struct ExecuTorchOptions {
  /// Hands all that it can to XNNPACK. Otherwise the file needs only the portable kernels.
  bool xnnpack = true;
  /// Whether the inputs, and the outputs, have places in the file's memory plan. Otherwise their memory is the
  /// caller's.
  bool plan_inputs = true;
  bool plan_outputs = true;
  /// As in `CompileOptions`.
  std::function<void(const std::string& stage, const std::function<std::string()>& describe)> on_stage;
};

/// Writes an optimised model atomically, or throws UnsupportedError with all that the runtime could not do.
void write_executorch(const Model& model, const std::string& path, const ExecuTorchOptions& options = {});

/// Going by its contents. Throws FileError if it cannot be read.
bool is_executorch_file(const std::string& path);
/// JSON: a list of the methods, each with its inputs, outputs, operators, delegates and memory.
std::string summarize_executorch(const std::string& path);
/// Each method's instructions, for people.
std::string list_executorch(const std::string& path);

}  // namespace kiln
