#include "passes/rounding.h"

#include <algorithm>
#include <array>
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

float round_group(std::span<float> weights, const FormatInfo& format) {
  const float extreme = *std::ranges::max_element(weights, {}, [](float weight) { return std::fabs(weight); });
  const auto whole = [&](float weight, float inverse) {
    constexpr float kRounder = 0x1.8p23F;
    return std::clamp(weight * inverse, static_cast<float>(format.min), static_cast<float>(format.max)) + kRounder -
           kRounder;
  };
  const auto stored = [&](float scale) {
    std::array<std::byte, sizeof(float)> bytes{};
    encode(format.scale_format, &scale, 1, bytes.data(), 0);
    return decode(format.scale_format, bytes.data(), 0);
  };
  // The extreme weight goes to about the longer end of the range. Each try's rounding then gets its best scale.
  constexpr int kTries = 4;
  float scale = extreme / static_cast<float>(format.min);
  float best = 0;
  for (int i = -kTries; std::isnormal(extreme) && i <= kTries; ++i) {
    const float inverse = static_cast<float>(format.min) * (1 + 0.125F * static_cast<float>(i) / kTries) / extreme;
    float products = 0;
    float squares = 0;
    for (float weight : weights) {
      const float number = whole(weight, inverse);
      products += number * weight;
      squares += number * number;
    }
    if (!(products * products / squares > best)) continue;
    best = products * products / squares;
    scale = products / squares;
  }
  scale = stored(scale);
  for (float& weight : weights) weight = std::isnormal(scale) ? whole(weight, 1 / scale) : 0;
  return scale;
}

}  // namespace kiln
