#pragma once

#include <functional>

#include "kiln/program.h"

namespace kiln {

/// A weight in the caller's memory, which is copied during the compile. Strides count elements.
struct BorrowedWeight {
  DType dtype;
  Sizes shape;
  Sizes strides;
  const void* data;
};

/// One method as `torch.export` serialises it.
struct ExportedMethod {
  std::string name = "forward";
  std::string json;
  std::map<std::string, BorrowedWeight> weights;
  /// The user's names for PyTorch's symbols, such as "s77".
  std::map<std::string, std::string> symbol_names;
  /// The parameters that may be passed by position, in order.
  std::vector<std::string> positional_parameters;
};

struct CompileOptions {
  RunOptions run;
  std::map<std::string, std::string> metadata;
  /// For dropout and the other random operators.
  int64_t seed = 0;
  /// Is told of each stage as it ends; `describe` prints the graphs as they are then.
  std::function<void(const std::string& stage, const std::function<std::string()>& describe)> on_stage;
};

Program compile(const std::vector<ExportedMethod>& methods, const CompileOptions& options = {});

/// Compiles a .pt2 file or loads a .kiln file, going by its contents. Nothing in it is unpickled.
Program compile_file(const std::string& path, const CompileOptions& options = {});

/// The ATen operators that can be imported, besides their in-place and `_copy` forms.
std::vector<std::string> supported_operators();

}  // namespace kiln
