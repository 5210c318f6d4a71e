#pragma once

#include "kiln/program.h"

namespace kiln {

enum class Precision : uint8_t { Float32, BFloat16, Int8, Int4, BFloat16x3, Float16 };

/// "fp32", "bf16x3", "bf16", "fp16", "int8" or "int4".
std::string_view name_of(Precision precision);
/// The inverse of `name_of`. Throws UnsupportedError for any other name.
Precision precision_named(std::string_view name);

/// The inputs of one call.
using Batch = std::vector<Tensor>;

struct PrecisionOptions {
  Precision precision = Precision::Int8;
  /// The method that the batches are for.
  std::string method = "forward";
  /// Typical inputs. For int8 they give each layer's input its range, which is otherwise found as it runs. For int4
  /// they say which weights matter most.
  std::vector<Batch> calibration;
  /// What the error is measured on, where there is no calibration.
  std::vector<Batch> examples;
  /// The most that the error's `rms` may be. A quarter of the calibration batches are held out to measure
  /// it, and the most sensitive layers stay wider until it is met. InputError says if only float32 would do.
  std::optional<double> max_error;
};

/// How far a program's floating-point results are from those of the float32 program that it was made from.
struct PrecisionError {
  /// The largest difference over the largest value, and the same in root mean squares; each for the worst result.
  double largest = 0;
  double rms = 0;
  /// The share of the first result's rows whose largest element is the same one.
  double agreement = 1;
  int64_t batches = 0;
  /// The budget, if there was one, and the layers that it kept wider: each one's name and precision.
  std::optional<double> max_error;
  std::vector<std::pair<std::string, std::string>> wider;
};

/// A new program with narrower weights in its matrix products, convolutions and embeddings. Sums stay 32 bits.
Program reduce_precision(const Program& program, const PrecisionOptions& options);

Precision precision_of(const Program& program);
/// As `reduce_precision` measured it, if it had inputs to.
std::optional<PrecisionError> precision_error_of(const Program& program);

/// Whether the instruction set in use multiplies bfloat16 numbers faster than float32 ones. If not, bf16 only halves
/// the weights.
bool has_bf16_products();

}  // namespace kiln
