#pragma once

#include <array>
#include <vector>

#include "kernels/runtime/microkernels.h"
#include "kiln/dtype.h"

namespace kiln::kernels {

/// Arithmetic in float32 or float64 on numbered values: the inputs, then the constants, then each instruction's result.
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

  DType dtype = DType::Float32;
  int inputs = 0;
  std::vector<double> constants;
  std::vector<Instruction> instructions;
  std::vector<Output> outputs;

  int first_result() const { return inputs + static_cast<int>(constants.size()); }
  int value_count() const { return first_result() + static_cast<int>(instructions.size()); }
};

/// A step whose operands are still numbers of places: one for each of the formula's values, then for each output,
/// and then a spare one for each output.
struct PlacedStep {
  StepCode code;
  std::array<int, 2> places;
};

/// How an output takes its value. A shared one may be the same memory as an input, so it waits for the last read.
enum class Delivery : uint8_t { Stored, Shared, Summed };

/// The steps that compute a formula around one held value.
std::vector<PlacedStep> write_steps(const Formula& formula, const std::vector<Delivery>& deliveries,
                                    const Microkernels& micro);

}  // namespace kiln::kernels
