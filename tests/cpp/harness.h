#pragma once

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <span>

#include "ir/builder.h"
#include "ir/module.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::testing {

/// Those that this CPU has, with and without its extensions, and the generic vector type at the widths of AVX2 and
/// AVX-512, with software forms of their extensions.
const std::vector<kernels::Microkernels>& all_instruction_sets();

/// The largest difference over the largest expected magnitude; infinite unless NaN and infinities match.
double relative_error(const Tensor& got, const Tensor& expected);

inline bool any_has(const std::set<std::string>& kernels, const std::string& part) {
  return std::ranges::any_of(kernels, [&](const std::string& name) { return name.find(part) != std::string::npos; });
}

/// The attributes of a convolution over two axes that have one stride and one padding.
Attributes square_window(int64_t stride, int64_t pad, int64_t groups = 1);

/// A graph under construction, with seeded values for its inputs.
class Case {
 public:
  explicit Case(int seed) : generator_(seed) {}

  int64_t pick(int64_t least, int64_t most) { return least + static_cast<int64_t>(generator_() % (most - least + 1)); }
  int64_t pick(const Sizes& choices) { return choices[pick(0, std::ssize(choices) - 1)]; }
  bool coin() { return pick(0, 1) == 1; }
  Sizes shuffled_axes(int rank);

  /// Small whole numbers, so that sums of products are exact in any order.
  Tensor whole_numbers(const Sizes& shape, DType dtype = DType::Float32);
  Tensor reals(const Sizes& shape, double spread = 2);

  Value input(const Tensor& value);
  /// An input of this shape that lies in memory with its axes in a random order.
  Value scrambled_input(const Sizes& shape, DType dtype = DType::Float32);
  /// A constant, or an input that kernels must pack on each call.
  Value weights(const Sizes& shape, DType dtype = DType::Float32);
  /// Perhaps a bias along `axis`, an addend and a clamp.
  Value with_epilogue(Value x, int axis);

  /// Runs the graph on the engine, with every instruction set and several thread counts, against the reference.
  /// Returns the kernels that ran.
  std::set<std::string> expect_match(const std::vector<Value>& outputs, double tolerance, bool winograd = false);
  /// The same, where `kernel` must run and the reference interpreter must not.
  void expect_kernel(const std::vector<Value>& outputs, const std::string& kernel, double tolerance);

  Graph graph;
  State state;
  Format products = Format::Float32;
  int least_parts = 3;
  /// What the reference computes in place of the outputs, if there are any.
  std::vector<Value> oracles;
  /// Those that `expect_match` runs on.
  std::span<const kernels::Microkernels> sets = all_instruction_sets();

 private:
  std::mt19937_64 generator_;
  std::vector<Tensor> inputs_;
};

}  // namespace kiln::testing
