#pragma once

#include <optional>

#include "core/strides.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// `Index` passes on those from 0 up to a size; `WrappedIndex` also counts negative ones from that size.
/// The logical ones take truth values, and any byte but zero is true.
// clang-format off
enum class IntegerOp : uint8_t {
  Copy, Neg, Abs, Not, Add, Sub, Mul, Div, Rem, Pow, Maximum, Minimum, And, Or, Xor, Equal, NotEqual, Less,
  LessEqual, LogicalNot, LogicalAnd, LogicalOr, LogicalXor, Where, Index, WrappedIndex,
};
// clang-format on

/// One pointwise operation on integers of any widths, which wrap as PyTorch's do.
class IntegerLoop {
 public:
  /// `nest` and `dtypes` describe one to three operands and then the result, which is dense and apart from them.
  IntegerLoop(IntegerOp op, LoopNest nest, std::vector<DType> dtypes, int64_t size, const CpuContext& cpu);

  /// Returns the first index out of range or divisor of zero, if there is one.
  std::optional<int64_t> run(void* const* arrays) const;

 private:
  template <class T>
  std::optional<int64_t> run_range(void* const* arrays, Range range) const;

  CpuContext cpu_;
  IntegerOp op_;
  std::vector<DType> dtypes_;
  int64_t size_;
  int64_t count_;
  /// Over three operands and the result.
  LoopNest nest_;
};

}  // namespace kiln::kernels
