#pragma once

#include "kiln/model.h"

// Each writes an optimised model atomically, or throws UnsupportedError with all that the format cannot express.
namespace kiln {

struct OnnxOptions {
  int opset = 20;
  /// Puts the weights in "<path>.data", as happens anyway past 2 GB.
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
