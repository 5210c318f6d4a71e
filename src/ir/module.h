#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace kiln {

/// The state that random operators draw from: int64 [seed, calls so far].
inline const std::string kRandomState = "kiln:random";

struct StateEntry {
  Tensor value;
  /// Its keys in PyTorch's `state_dict`: several when tied, none when PyTorch does not save it.
  std::vector<std::string> keys;
  bool is_parameter = false;
  bool requires_grad = false;
};

using State = std::map<std::string, StateEntry>;

struct Method {
  std::string name;
  Graph graph;
  std::vector<std::string> input_names;
  std::vector<std::string> output_names;
  /// JSON: how Python's arguments and results nest around the graph's flat ones. See docs/file-format.md.
  std::string structure;
  /// This many of the last outputs are gradients, each of the parameter that it is named after. Only exporters meet it.
  int gradient_count = 0;
};

/// Methods over shared state. After import every weight is state; `freeze` makes constants of the unwritten ones.
struct Module {
  std::vector<Method> methods;
  State state;
  std::map<std::string, std::string> metadata;
};

}  // namespace kiln
