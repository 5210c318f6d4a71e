#pragma once

#include "core/strides.h"
#include "kernels/elementwise/formula_code.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

struct LoopArray {
  DType dtype;
  Sizes strides;
};

/// Runs a formula over a nest of loops in one pass. Arrays that are not dense and of its dtype go through buffers in
/// L1, a block at a time. An output may be the same memory as an input with the same strides. A summed output is dense.
class FusedLoop {
 public:
  /// `arrays` are the inputs and then the outputs.
  FusedLoop(Formula formula, const Sizes& sizes, const std::vector<LoopArray>& arrays, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(void* const* arrays, std::byte* scratch) const;

 private:
  /// How a block sees an array: as one number, as one row over and over, where it lies, or through a buffer.
  enum class Access : uint8_t { Scalar, Periodic, InPlace, Buffered };

  /// The axis that all sums run along, if tasks are given whole sums. Otherwise each has totals for all of them.
  enum class OwnedSums : uint8_t { None, AlongColumns, AlongRows };

  struct Array {
    DType dtype;
    int64_t row_stride;
    int64_t column_stride;
    bool sums;
    Access access = Access::Buffered;
    int place = 0;
    int64_t sum_count = 0;
    Area<double> totals;
  };
  struct Block {
    int64_t plane;
    int64_t row;
    int64_t column;
    int64_t rows;
    int64_t columns;
  };
  template <class Real>
  class Worker;

  int64_t rows() const { return *(nest_.sizes.end() - 2); }
  int64_t columns() const { return nest_.sizes.back(); }
  /// The 32-bit words in one of the formula's numbers.
  int64_t words() const { return formula_.dtype == DType::Float64 ? 2 : 1; }
  int64_t group() const { return int64_t{kHeldVectors} * cpu_.micro->lanes / words(); }
  int64_t blocks_across() const { return divide_up(columns(), block_columns_); }
  int64_t blocks_down() const { return divide_up(rows(), block_rows_); }
  /// How many blocks in a row go to one task.
  int64_t blocks_together() const;
  OwnedSums find_owned_sums() const;
  int64_t count_tasks();
  /// Says whether any array then needs a buffer.
  bool cut_into_blocks(int64_t most_numbers);
  void lay_out_places();
  void write_sums(void* const* arrays, std::byte* scratch) const;

  Formula formula_;
  CpuContext cpu_;
  LoopNest nest_;
  std::vector<Array> arrays_;
  std::vector<PlacedStep> steps_;
  OwnedSums owned_ = OwnedSums::None;
  int64_t period_ = 0;
  int64_t block_rows_ = 0;
  int64_t block_columns_ = 0;
  int64_t blocks_ = 0;
  int64_t tasks_ = 0;
  /// Where each place is within a thread's buffers.
  Sizes place_offsets_;
  ScratchPlan scratch_;
  Area<> buffers_;
  Area<FormulaOperand> places_;
  Area<FormulaStep> bound_steps_;
  Area<std::byte*> starts_;
  Area<const std::byte*> loaded_;
  Area<float*> streams_;
};

}  // namespace kiln::kernels
