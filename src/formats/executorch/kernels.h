#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::pte {

constexpr std::string_view kViewKernel = "executorch_prim::et_view.default";

/// One of the runtime's own kernels. A call lists the parameters, then the tensors to write, then what it returns.
struct Kernel {
  /// The operator that it computes, such as "aten.add.Tensor".
  std::string target;
  std::vector<std::string> parameters;
  /// How many tensors or lists of them it is given to write. With none, it works on numbers, gives a view, or changes
  /// its first argument.
  size_t outs = 0;

  size_t stack_size() const { return parameters.size() + outs + 1; }
};

/// `name` is like "aten::add.out".
std::optional<Kernel> kernel_named(std::string_view name);

}  // namespace kiln::pte
