#pragma once

#include "core/strides.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

enum class System : uint8_t { General, Lower, Upper, Cholesky };

/// The operands have any strides, over the batch's axes and then rows and columns. The result is dense.
struct SystemShape {
  System system;
  Sizes batch;
  int64_t size;
  /// The right-hand side's.
  int64_t columns;
  Sizes a_strides;
  Sizes b_strides;
  /// What a pivot of zero is taken for.
  double least_pivot;
};

/// Solves linear systems, by LU factors with partial pivoting unless they are triangular, or finds Cholesky factors.
/// A solution has one more column, of the pivots with the signs of the exchanges. A failed factor holds NaN.
template <class Real>
class Factorization {
 public:
  Factorization(SystemShape shape, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  double flops() const;
  void run(const Real* a, const Real* b, Real* result, std::byte* scratch) const;

 private:
  class Matrix;

  SystemShape shape_;
  CpuContext cpu_;
  int64_t lanes_;
  /// The working copy's rows are whole vectors of the matrix, and then of the right-hand side.
  int64_t right_;
  int64_t end_;
  int64_t stride_;
  /// Whether the threads share each matrix, and not the batch.
  bool is_shared_;
  ScratchPlan scratch_;
  Area<Real> work_;
};

}  // namespace kiln::kernels
