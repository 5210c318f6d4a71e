#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/number_format.h"
#include "kiln/tensor.h"

namespace kiln {

/// An input channel of a layer, in the units that its integer weights multiply.
struct Signal {
  float mean = 1;
  float variance = 1;
};

/// Rounds one output's weights, [inputs, taps] and each within 127 of zero, so that their errors cancel. Neighbouring
/// pixels are alike and an input's mean is always there, so errors that add up over taps, or over means, cost far more
/// than their size suggests (Guo and others, "SQuant", 2022).
void round_to_cancel(std::span<const float> exact, std::span<const Signal> inputs, int8_t* rounded);

/// Replaces one group of weights with whole numbers of the format, and returns the scale, which its scale format holds
/// exactly. Of several scales it takes the one with the least squared error.
/// Each weight's squared error counts by its `importance`.
float round_group(std::span<float> weights, const float* importance, const FormatInfo& format);
/// From the mean square of each input.
std::vector<float> importance_of(std::vector<float> mean_squares);

/// Turns one output's weights, as [inputs, taps] and times their inputs' steps, into multiples of the scale that it
/// returns. Each is then within 127. With `bounds_pairs` so is the sum of those of inputs 2i and 2i + 1 at one tap,
/// which keeps x86's older byte product from saturating. That costs half a bit on normal weights, and less where there
/// are outliers.
float scale_to_bytes(std::span<float> weights, std::span<const float> steps, bool bounds_pairs);

/// The same floats in `dtype` if that holds each of them exactly, and otherwise as they are.
Tensor narrowed_if_exact(const Tensor& values, DType dtype);

}  // namespace kiln
