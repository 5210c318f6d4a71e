#pragma once

#include "kernels/machine.h"
#include "kiln/tensor.h"

namespace kiln::kernels {

enum class LineOp : uint8_t { Sum, Max, Min, ArgMax, ArgMin, CumSum, Ascending, Descending };

/// A dense array as [outer, length, inner], whose lines run along the middle axis.
struct LineShape {
  DType dtype;
  int64_t outer;
  int64_t length;
  int64_t inner;
  /// How many of each line's sorted positions anybody reads.
  int64_t wanted;
};

/// Selects from, sums or sorts each line. NaN wins a maximum and a minimum and sorts last; the first of equals leads.
class Lines {
 public:
  Lines(LineOp op, const LineShape& shape, const Machine& machine);

  static bool takes(DType dtype);
  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(const void* x, void* y, std::byte* scratch) const;

 private:
  template <class T>
  void run_as(const T* x, void* y, std::byte* scratch) const;

  LineOp op_;
  LineShape shape_;
  Machine machine_;
  ScratchPlan scratch_;
  Area<std::byte> entries_;
};

}  // namespace kiln::kernels
