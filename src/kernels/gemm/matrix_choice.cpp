#include "kernels/gemm/matrix_choice.h"

#include <algorithm>
#include <limits>
#include <span>

namespace kiln::kernels {
namespace {

// For one vector, loads and stores included.
constexpr double kConversionCycles = 1.5;

bool suits(const MatrixKernel& kernel, const ProductNeeds& needs) {
  const FormatInfo input = info(kernel.input);
  const FormatInfo stored = info(needs.weights);
  if (input.is_integer() != info(needs.input).is_integer() || input.bits < info(needs.input).bits) return false;
  if (kernel.weights == needs.weights) return true;
  if (needs.weights == Format::Float32) return kernel.pack_weights != nullptr;
  return kernel.widen_weights != nullptr && stored.bits < info(kernel.weights).bits;
}

double cycles_of(const MatrixKernel& kernel, const ProductNeeds& needs) {
  const auto rows = static_cast<double>(needs.rows);
  const auto columns = static_cast<double>(round_up(needs.columns, kernel.column_alignment));
  const auto depth = static_cast<double>(round_up(needs.depth, kernel.depth_alignment));
  const double converted = (kernel.pack_input != nullptr ? rows : 0) + (kernel.weights != needs.weights ? columns : 0);
  return rows * columns * depth / kernel.rate + converted * depth / kernel.column_alignment * kConversionCycles;
}

}  // namespace

const MatrixKernel& choose_matrix_kernel(const ProductNeeds& needs, const Microkernels& micro) {
  return *std::ranges::min_element(
      std::span(micro.matrix_kernels, micro.matrix_kernel_count), {}, [&](const MatrixKernel& kernel) {
        return suits(kernel, needs) ? cycles_of(kernel, needs) : std::numeric_limits<double>::infinity();
      });
}

}  // namespace kiln::kernels
