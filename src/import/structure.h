#pragma once

#include <functional>

#include "formats/json.h"

namespace kiln {

/// Where a leaf sits among a method's arguments or results.
struct LeafPath {
  /// For people, such as "batch.image".
  std::string name;
  /// As PyTorch's guards spell it, such as "L['batch']['image']".
  std::string source;
};

/// Is called for each leaf in order, and returns its description.
using LeafReader = std::function<Json(const LeafPath&)>;

/// Turn torch.export's pytree specs into the `structure` of docs/file-format.md.
Json read_argument_structure(const Json& graph_module, const std::vector<std::string>& positional_parameters,
                             const LeafReader& leaf);
Json read_result_structure(const Json& graph_module, const LeafReader& leaf);

}  // namespace kiln
