#pragma once

#include "formats/executorch/kernels.h"
#include "import/executorch/machine.h"

namespace kiln {
struct GraphContext;
}

namespace kiln::pte {

/// One instruction that calls a kernel. Its arguments go by the kernel's names for them.
struct KernelCall {
  Machine& machine;
  const Kernel& kernel;
  const std::vector<int>& arguments;

  /// The operator's name without its namespace and overload, such as "add".
  std::string name() const;
  /// Whether there is such a parameter, and it is not None.
  bool has(std::string_view parameter) const;
  int id(std::string_view parameter) const;
  kiln::Value tensor(std::string_view parameter) const { return machine.read(id(parameter)); }
  Dim number(std::string_view parameter) const { return machine.number(id(parameter)); }
  /// A list of integers, or one alone.
  Shape numbers(std::string_view parameter) const;
};

/// `sizes` with its one `open` entry, if it has any, worked out so that it holds as many elements as `x`.
Shape completed(Shape sizes, int64_t open, kiln::Value x);

/// A file records only the bounds of a dynamic tensor. This is a result's shape, for the import rules that go by it.
std::optional<Shape> result_shape(const KernelCall& call, size_t index);

/// The result of a `quantized_decomposed` kernel that PyTorch has no operator for.
std::optional<kiln::Value> quantized_kernel(const KernelCall& call);

void import_kernel(const KernelCall& call, GraphContext& context);
void import_delegate(Machine& machine, const xnn::Graph& graph, const std::vector<int>& arguments);

}  // namespace kiln::pte
