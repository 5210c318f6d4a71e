#include "passes/rounding.h"

#include <algorithm>
#include <cmath>

namespace kiln {
namespace {

// Taking the other neighbour of a weight that is far from half-way never pays.
constexpr float kLeastMovedError = 0.35F;

// One input channel's weights.
struct Taps {
  const float* exact;
  int8_t* rounded;
  int64_t count;

  float error(int64_t tap) const { return static_cast<float>(rounded[tap]) - exact[tap]; }

  float total_error() const {
    float total = 0;
    for (int64_t tap = 0; tap < count; ++tap) total += error(tap);
    return total;
  }

  int64_t furthest(float sign) const {
    int64_t found = 0;
    for (int64_t tap = 1; tap < count; ++tap) found = error(tap) * sign > error(found) * sign ? tap : found;
    return found;
  }

  /// Rounds the other way the weight whose error goes furthest in this direction.
  bool take_back(float sign) const {
    const int64_t tap = furthest(sign);
    const int moved = rounded[tap] - static_cast<int>(sign);
    if (std::abs(moved) > 127) return false;
    rounded[tap] = static_cast<int8_t>(moved);
    return true;
  }
};

}  // namespace

void round_to_cancel(std::span<const float> exact, std::span<const Signal> inputs, int8_t* rounded) {
  for (size_t i = 0; i < exact.size(); ++i) rounded[i] = static_cast<int8_t>(exact[i] + std::copysign(0.5F, exact[i]));
  const int64_t count = std::ssize(exact) / std::ssize(inputs);
  const auto taps_of = [&](size_t input) { return Taps{&exact[input * count], rounded + input * count, count}; };

  std::vector<float> errors(inputs.size());
  float bias = 0;
  for (size_t input = 0; input < inputs.size(); ++input) {
    float& error = errors[input] = taps_of(input).total_error();
    while (std::fabs(error) > 0.5F && taps_of(input).take_back(std::copysign(1.0F, error)))
      error -= std::copysign(1.0F, error);
    bias += error * inputs[input].mean;
  }

  // Moving one adds to the noise and takes from the bias. The best bargains go first.
  const auto noise_of = [&](size_t input) { return inputs[input].variance * (1 - 2 * std::fabs(errors[input])); };
  std::vector<std::pair<float, size_t>> bargains;
  for (size_t input = 0; input < inputs.size(); ++input) {
    const float price = noise_of(input) / std::fabs(inputs[input].mean);
    if (std::fabs(errors[input]) > kLeastMovedError && errors[input] * inputs[input].mean * bias > 0 &&
        std::isfinite(price))
      bargains.emplace_back(price, input);
  }
  std::ranges::sort(bargains);
  for (const auto& [price, input] : bargains) {
    const float sign = std::copysign(1.0F, errors[input]);
    const float left = bias - sign * inputs[input].mean;
    if (left * left + noise_of(input) < bias * bias && taps_of(input).take_back(sign)) bias = left;
  }
}

}  // namespace kiln
