#pragma once

#include <array>

#include "core/strides.h"
#include "kernels/machine.h"

namespace kiln::kernels {

/// Arithmetic in float32 on numbered values: the inputs, then the constants, then each instruction's result.
struct Formula {
  struct Instruction {
    Arithmetic operation;
    /// An operation with fewer operands repeats its first.
    std::array<int, 3> operands;
  };

  struct Output {
    int value;
    /// Whether elements that the output's strides send to one place are added up.
    bool sums = false;
  };

  int inputs = 0;
  std::vector<float> constants;
  std::vector<Instruction> instructions;
  std::vector<Output> outputs;
};

struct LoopArray {
  DType dtype;
  Sizes strides;
};

/// Runs a formula over a nest of loops, one block at a time, so that everything between its inputs and outputs
/// stays in L1. An output may be the same memory as an input with the same strides. A summed output is dense.
class FusedLoop {
 public:
  /// `arrays` are the inputs and then the outputs.
  FusedLoop(Formula formula, const Sizes& sizes, const std::vector<LoopArray>& arrays, const Machine& machine);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(void* const* arrays, std::byte* scratch) const;

 private:
  enum class Access : uint8_t { Scalar, InPlace, Copied, Summed };

  struct Array {
    DType dtype;
    Access access;
    int64_t row_stride;
    int64_t column_stride;
    int64_t sum_count = 0;
    Area<double> sums;
  };

  struct Block {
    int64_t plane;
    int64_t row;
    int64_t column;
    int64_t rows;
    int64_t columns;
  };

  class Worker;

  void assign_registers();
  void plan_sums();
  void write_sums(void* const* arrays, std::byte* scratch) const;

  Formula formula_;
  Machine machine_;
  LoopNest nest_;
  std::vector<Array> arrays_;
  int64_t block_rows_;
  int64_t block_columns_;
  int64_t blocks_;
  int64_t tasks_;
  /// Where each value's block lives within a thread's registers.
  Sizes register_offsets_;
  ScratchPlan scratch_;
  Area<> registers_;
  Area<Stream> streams_;
  Area<std::byte*> starts_;
  Area<const std::byte*> loaded_;
};

}  // namespace kiln::kernels
