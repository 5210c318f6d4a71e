#include "passes/rounding.h"
#include "core/elements.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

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

float scale_to_bytes(std::span<float> weights, std::span<const float> steps, bool bounds_pairs) {
  const size_t taps = weights.size() / steps.size();
  double largest = 0;
  for (size_t input = 0; input < steps.size(); ++input) {
    for (size_t i = input * taps; i < (input + 1) * taps; ++i) {
      const double weight = static_cast<double>(weights[i]) * steps[input];
      const double partner =
          bounds_pairs && input % 2 == 1 ? static_cast<double>(weights[i - taps]) * steps[input - 1] : 0;
      largest = std::max({largest, std::fabs(weight), std::fabs(weight + partner)});
    }
  }
  const double factor = largest > 0 ? 127 / largest : 0;
  for (size_t input = 0; input < steps.size(); ++input) {
    for (size_t i = input * taps; i < (input + 1) * taps; ++i)
      weights[i] = static_cast<float>(weights[i] * (steps[input] * factor));
  }
  return static_cast<float>(largest / 127);
}

std::vector<float> importance_of(std::vector<float> mean_squares) {
  // An input that calibration found quiet may not stay so.
  constexpr double kLeastShare = 0.05;
  const double mean =
      std::accumulate(mean_squares.begin(), mean_squares.end(), 0.0) / static_cast<double>(mean_squares.size());
  for (float& square : mean_squares) square = static_cast<float>((mean > 0 ? square / mean : 0) + kLeastShare);
  return mean_squares;
}

float round_group(std::span<float> weights, const float* importance, const FormatInfo& format) {
  const float extreme = *std::ranges::max_element(weights, {}, [](float weight) { return std::fabs(weight); });
  const auto least = static_cast<float>(format.min);
  const auto most = static_cast<float>(format.max);
  const auto whole = [&](float number) {
    constexpr float kRounder = 0x1.8p23F;
    return std::min(std::max(number, least), most) + kRounder - kRounder;
  };
  const auto stored = [&](float scale) {
    std::array<std::byte, sizeof(float)> bytes{};
    encode(format.scale_format, &scale, 1, bytes.data(), 0);
    return decode(format.scale_format, bytes.data(), 0);
  };
  // The extreme weight goes to about the longer end of the range. Each try's rounding then gets its best scale. The
  // tries are the inner loop, which the compiler makes vectors of.
  constexpr int kTries = 16;
  std::array<float, kTries> reaches{};
  for (int i = 0; i < kTries; ++i) reaches[i] = least * (0.85F + 0.025F * static_cast<float>(i));
  std::array<float, kTries> products{};
  std::array<float, kTries> squares{};
  for (size_t k = 0; std::isnormal(extreme) && k < weights.size(); ++k) {
    const float share = weights[k] / extreme;
    // A trained model suffers more from a clipped large weight than its squared error says.
    const float cost = importance[k] * std::sqrt(share * share + 0.1F);
    for (int i = 0; i < kTries; ++i) {
      const float number = whole(share * reaches[i]);
      products[i] += cost * number * share;
      squares[i] += cost * number * number;
    }
  }
  float scale = 0;
  float best = 0;
  for (int i = 0; i < kTries; ++i) {
    if (!(products[i] * products[i] > best * squares[i])) continue;
    best = products[i] * products[i] / squares[i];
    scale = products[i] / squares[i] * extreme;
  }
  scale = stored(scale);
  const float inverse = std::isnormal(scale) ? 1 / scale : 0;
  for (float& weight : weights) weight = whole(weight * inverse);
  return scale;
}

Tensor narrowed_if_exact(const Tensor& values, DType dtype) {
  if (values.dtype() == dtype) return values;
  const std::vector<float> exact = elements_of<float>(values);
  const Tensor narrow = tensor_of(dtype, values.shape(), exact);
  return elements_of<float>(narrow) == exact ? narrow : values;
}

}  // namespace kiln
