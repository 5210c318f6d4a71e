#include "ir/unrolling.h"

#include "ir/builder.h"

namespace kiln {

Value slice_for_round(Value x, Value round) {
  const std::optional<double> number = uniform_value(round);
  return number ? squeeze(slice(x, 0, static_cast<int64_t>(*number), 1), {0}) : take(x, round, 0);
}

std::vector<Value> repeat_or_unroll(const Dim& rounds, std::vector<Value> operands, int64_t carried,
                                    const LoopStep& step) {
  constexpr int64_t kMostUnrolled = 512;
  if (!rounds.is_constant() || rounds == 0 || rounds.constant() > kMostUnrolled)
    return repeat(rounds, operands, carried, step);
  std::vector<std::vector<Value>> stacks;
  for (int64_t round = 0; round < rounds.constant(); ++round) {
    const std::vector<Value> results = step(scalar(operands[0].graph(), DType::Int64, Dim(round)), operands);
    std::copy_n(results.begin(), carried, operands.begin());
    stacks.resize(results.size() - carried);
    for (size_t i = 0; i < stacks.size(); ++i) stacks[i].push_back(unsqueeze(results[carried + i], 0));
  }
  operands.resize(carried);
  for (const std::vector<Value>& stack : stacks) operands.push_back(concat(stack, 0));
  return operands;
}

}  // namespace kiln
