#pragma once

#include "kiln/model.h"
#include "kiln/precision.h"

// Each writes an optimised model atomically, or throws UnsupportedError with all that the format cannot express.
namespace kiln {

enum class ExportFormat : uint8_t { ExecuTorch, Onnx, LiteRT, StableHlo };

/// What a reduced model's file computes, to check it by. Where the format's int8 kernels give bytes, their results are
/// rounded too. A layer that may round its input as it runs does not, since each runtime has its own way.
/// A `nudge` of about 0.01 gives a twin that shows how far a right runtime may stray: such layers do round, and every
/// other rounding's threshold moves by that share of a step.
Model as_exported(const Model& model, ExportFormat format, double nudge = 0);
/// As `reduce_precision`, but the error that is recorded, and that a budget bounds, is the worst of what files in these
/// formats compute. Without a budget it is measured on the last two batches.
Program reduce_precision(const Program& program, const PrecisionOptions& options,
                         std::span<const ExportFormat> formats);
/// Gives each dynamic size of the inputs that has no upper bound this one, as ExecuTorch needs.
Model with_max_size(const Model& model, int64_t max_size);
/// Whether it has narrow weights or rounded activations, be they Kiln's or an imported model's.
bool is_reduced(const Model& model);
/// What an `ExternalProgram` needs to know of the model in a file. The random seed is not counted as state.
std::map<std::string, std::string> metadata_of(const Model& model);
bool has_state(const Model& model);

struct OnnxOptions {
  int opset = 20;
  /// Puts the weights in "<path>.data", as happens anyway past 2 GB, or where several methods share over 1 MB of them.
  bool external_data = false;
  /// Gives each state input its initial value as a default, which OpenVINO takes for a constant. Otherwise the caller
  /// feeds the state, starting from `Model::state`.
  bool state_defaults = false;
};

/// ONNX holds one graph a file, so the first method goes to `path` and each other to "<stem>.<method>.onnx".
void write_onnx(const Model& model, const std::string& path, const OnnxOptions& options = {});

struct StableHloOptions {
  /// Puts the weights in "<stem>.safetensors", as IREE parameters in the scope "model", and not at the text's end.
  bool external_data = false;
};

/// An MLIR module with a function for each method, for `iree-compile`.
void write_stablehlo(const Model& model, const std::string& path, const StableHloOptions& options = {});

/// A .tflite file with a signature for each method.
void write_litert(const Model& model, const std::string& path);

}  // namespace kiln
