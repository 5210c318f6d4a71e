#pragma once

#include "export/stablehlo/function.h"

namespace kiln::stablehlo {

/// An MLIR module, with its weights kept apart: as resources at the end of the text, or in a .safetensors file.
class Document {
 public:
  /// With `external_data`, the weights are IREE parameters in the scope "model".
  explicit Document(bool external_data) : external_data_(external_data) {}

  /// The dtype that weights and state are stored in: IREE reads neither bool nor unsigned ones.
  static DType stored_dtype(DType dtype) { return dtype <= DType::UInt8 ? DType::Int8 : dtype; }

  /// Gives the value in its stored dtype.
  Slot load_constant(Function& function, const Tensor& value);
  /// Declares a mutable global, and gives its symbol.
  std::string add_variable(const std::string& name, const Tensor& value);
  void add_function(std::string_view text) { functions_ += text; }

  /// External weights go to "<path>.safetensors": "<stem>.safetensors" may well be the model's own checkpoint.
  void save(const std::string& path, const std::map<std::string, std::string>& metadata) const;

 private:
  std::string initial_value(const Tensor& value);

  bool external_data_;
  std::string globals_;
  std::string functions_;
  std::vector<Tensor> weights_;
  /// By `constant_key`: a global's symbol or an attribute. The tensor keeps the key's address from being used again.
  std::map<std::string, std::pair<std::string, Tensor>> constants_;
};

}  // namespace kiln::stablehlo
