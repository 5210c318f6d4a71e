#pragma once

#include "formats/executorch/program.h"
#include "ir/module.h"

namespace kiln::executorch {

/// An argument or a result as the runtime passes it.
struct Leaf {
  enum class Kind : uint8_t { Tensor, Number, Fixed };

  Kind kind;
  /// Among the graph's inputs or outputs.
  int index = 0;
  pte::Value fixed;
};

/// A method's arguments or its results, flat, with PyTorch's description of how they nest.
struct Leaves {
  std::vector<Leaf> leaves;
  std::string nesting;
};

Leaves arguments_of(const Method& method);
Leaves results_of(const Method& method);

}  // namespace kiln::executorch
