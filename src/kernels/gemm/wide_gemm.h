#pragma once

#include "kernels/gemm/contraction.h"

namespace kiln::kernels {

/// A contraction in float64 or in 64-bit integers. It packs the operand with fewer lines, and reads the other where it
/// lies.
class WideGemm {
 public:
  WideGemm(const Contraction& shape, bool are_integers, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(const void* a, const void* b, void* c, std::byte* scratch) const;

 private:
  /// An operand, whose lines are A's rows or B's columns.
  struct Side {
    Walk batch, lines, depth;
    /// Its lines in the result.
    Walk result;
  };

  template <class Number>
  void run_task(const Number* streamed, const Number* packed, Number* c, int64_t task, std::byte* scratch,
                int thread) const;

  CpuContext cpu_;
  bool are_integers_;
  bool packs_a_;
  Side streamed_, packed_;
  Walk c_batch_;
  int64_t column_blocks_;
  int64_t row_blocks_;
  ScratchPlan scratch_;
  Area<std::byte> panels_;
};

}  // namespace kiln::kernels
