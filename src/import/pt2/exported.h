#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/module.h"

namespace kiln {

/// A weight as PyTorch holds it: a strided window on some storage. A complex one has a last axis of its two parts.
struct ExportedWeight {
  DType dtype;
  Sizes shape;
  Sizes strides;
  const std::byte* data;
  /// Keeps the memory alive, if it may be kept instead of copied.
  std::shared_ptr<std::byte> owner;
};

/// One `torch.export` program: its JSON, and its weights by their PyTorch names.
struct ExportedSource {
  std::string method = "forward";
  std::string json;
  std::map<std::string, ExportedWeight> weights;
  /// What the JSON forgets: the user's names for symbols, and the method's parameters in order.
  std::map<std::string, std::string> symbol_names;
  std::vector<std::string> positional_parameters;
};

/// Reads the graph and weights of a .pt2 archive. Its pickled parts are never opened. Throws FileError.
ExportedSource read_pt2(const std::string& path);

/// Every weight becomes state. Throws UnsupportedError with a line for each operator that Kiln lacks.
Module import_exported(const std::vector<ExportedSource>& sources, int64_t seed);

/// Consulted where no rule serves: see `kiln::Decomposer`. It may be empty.
std::function<std::optional<std::string>(const std::string&)>& decomposer();

/// The functional operators that have an import rule, in order.
std::vector<std::string> imported_operators();

}  // namespace kiln
