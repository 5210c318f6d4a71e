#include "engine/plan/weight_facts.h"

#include <algorithm>
#include <cstdlib>

#include "core/elements.h"

namespace kiln::engine {
namespace {

int largest_pair_sum(const int8_t* row, int64_t inputs, int64_t taps) {
  int largest = 0;
  if (taps == 1) {
    for (int64_t i = 0; i < inputs / 2; ++i) largest = std::max(largest, std::abs(row[2 * i] + row[2 * i + 1]));
    return largest;
  }
  for (int64_t input = 0; input + 1 < inputs; input += 2) {
    for (int64_t i = input * taps; i < (input + 1) * taps; ++i)
      largest = std::max(largest, std::abs(row[i] + row[i + taps]));
  }
  return largest;
}

WeightFacts facts_of_bytes(const int8_t* row, int64_t outputs, int64_t inputs, int64_t taps) {
  WeightFacts facts{0, 0};
  for (int64_t output = 0; output < outputs; ++output, row += inputs * taps) {
    facts.pair_sum = std::max<int64_t>(facts.pair_sum, largest_pair_sum(row, inputs, taps));
    int64_t sum = 0;
    int64_t magnitudes = 0;
    for (int64_t i = 0; taps > 1 && i < inputs * taps; ++i) sum += row[i], magnitudes += std::abs(row[i]);
    facts.channel_sum = std::max(facts.channel_sum, taps > 1 ? (magnitudes + std::abs(sum)) / 2 : 128 * inputs);
  }
  return facts;
}

bool has_masked_taps(const Tensor& weights, int64_t outputs, int64_t inputs, int64_t taps) {
  const auto is_zero = [&](int64_t position) {
    float weight = 0;
    read_elements(weights.dtype(), weights.bytes() + position * size_of(weights.dtype()), 1, 1, &weight);
    return weight == 0;
  };
  for (int64_t output = 0; output < outputs; ++output) {
    int64_t masked = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      int64_t input = 0;
      while (input < inputs && is_zero((output * inputs + input) * taps + tap)) ++input;
      masked += input == inputs ? 1 : 0;
    }
    if (masked > 0 && masked < taps) return true;
  }
  return false;
}

}  // namespace

WeightFacts facts_of(const Tensor& weights, bool is_transposed) {
  if (weights.size() == 0 || weights.rank() < 2) return {};
  const int64_t outputs = weights.shape()[is_transposed ? 1 : 0];
  const int64_t inputs = weights.shape()[is_transposed ? 0 : 1];
  const int64_t taps = weights.size() / outputs / inputs;
  if (weights.dtype() != DType::Int8)
    return {.has_masked_taps =
                is_floating(weights.dtype()) && taps > 1 && has_masked_taps(weights, outputs, inputs, taps)};
  const Tensor rows =
      is_transposed ? Tensor::gather(DType::Int8, {outputs, inputs}, {1, outputs}, weights.bytes()) : weights;
  return facts_of_bytes(rows.data<int8_t>(), outputs, inputs, taps);
}

}  // namespace kiln::engine
