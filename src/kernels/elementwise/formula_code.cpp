#include "kernels/elementwise/formula_code.h"

#include <algorithm>
#include <span>

namespace kiln::kernels {
namespace {

std::span<const int> operands_of(const Formula::Instruction& instruction) {
  return std::span(instruction.operands).first(operand_count(instruction.operation));
}

class StepWriter {
 public:
  StepWriter(const Formula& formula, const std::vector<Delivery>& deliveries, const Microkernels& micro)
      : formula_(formula), deliveries_(deliveries), micro_(micro), reads_(formula.value_count()) {
    for (const Formula::Instruction& instruction : formula.instructions) {
      for (int operand : operands_of(instruction)) ++reads_[operand];
    }
    for (int input = 0; input < formula.inputs; ++input) input_reads_ += reads_[input];
    for (const Formula::Output& output : formula.outputs) input_reads_ += output.value < formula.inputs ? 1 : 0;
  }

  std::vector<PlacedStep> write() {
    for (int value = 0; value < formula_.first_result(); ++value) {
      const auto uses = std::ranges::count(formula_.outputs, value, &Formula::Output::value);
      if (uses == 0) continue;
      hold(value);
      if (value < formula_.inputs) input_reads_ -= uses;
      deliver(value);
    }
    for (size_t index = 0; index < formula_.instructions.size(); ++index) compute(index);
    for (int output : waiting_) {
      transfer(Transfer::Load, spare_of(output));
      transfer(Transfer::Store, formula_.value_count() + output);
    }
    transfer(Transfer::End, 0);
    return std::move(steps_);
  }

 private:
  bool is_wide() const { return formula_.dtype == DType::Float64; }
  int spare_of(int output) const { return formula_.value_count() + static_cast<int>(deliveries_.size()) + output; }

  void transfer(Transfer kind, int place) {
    steps_.push_back({micro_.transfers[static_cast<int>(kind)], {place, place}});
  }

  void hold(int value) {
    if (held_ != value) transfer(Transfer::Load, value);
    held_ = value;
  }

  void deliver(int value) {
    for (int output = 0; output < std::ssize(deliveries_); ++output) {
      if (formula_.outputs[output].value != value) continue;
      const bool waits = deliveries_[output] == Delivery::Shared && input_reads_ > 0;
      if (waits) waiting_.push_back(output);
      transfer(deliveries_[output] == Delivery::Summed ? (is_wide() ? Transfer::SumFloat64 : Transfer::Sum)
                                                       : Transfer::Store,
               waits ? spare_of(output) : formula_.value_count() + output);
    }
  }

  void compute(size_t index) {
    const Formula::Instruction& instruction = formula_.instructions[index];
    std::vector<int> others(operands_of(instruction).begin(), operands_of(instruction).end());
    input_reads_ -= std::ranges::count_if(others, [&](int operand) { return operand < formula_.inputs; });
    if (std::ranges::count(others, held_) == 0) hold(others[0]);
    const auto position = std::ranges::find(others, held_) - others.begin();
    others.erase(others.begin() + position);
    others.resize(2, 0);
    const auto& codes = is_wide() ? micro_.float64_arithmetic : micro_.arithmetic;
    steps_.push_back({codes[static_cast<int>(instruction.operation)][position], {others[0], others[1]}});

    held_ = formula_.first_result() + static_cast<int>(index);
    const bool feeds_next = index + 1 < formula_.instructions.size() &&
                            std::ranges::count(operands_of(formula_.instructions[index + 1]), held_) > 0;
    if (reads_[held_] > (feeds_next ? 1 : 0)) transfer(Transfer::Store, held_);
    deliver(held_);
  }

  const Formula& formula_;
  const std::vector<Delivery>& deliveries_;
  const Microkernels& micro_;
  std::vector<int> reads_;
  /// Those still to come.
  int64_t input_reads_ = 0;
  int held_ = -1;
  std::vector<int> waiting_;
  std::vector<PlacedStep> steps_;
};

}  // namespace

std::vector<PlacedStep> write_steps(const Formula& formula, const std::vector<Delivery>& deliveries,
                                    const Microkernels& micro) {
  return StepWriter(formula, deliveries, micro).write();
}

}  // namespace kiln::kernels
