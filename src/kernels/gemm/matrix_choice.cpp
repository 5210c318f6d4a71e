#include "kernels/gemm/matrix_choice.h"

#include <algorithm>
#include <limits>
#include <span>

namespace kiln::kernels {
namespace {

// For one vector, loads and stores included.
constexpr double kConversionCycles = 1.5;
constexpr double kSplitCycles = 3;
constexpr double kDynamicCycles = 5;
// A vector of sums that goes through memory on the way to its epilogue.
constexpr double kStoredSumCycles = 4;

// Whether a row is rounded to integers must not depend on how many come with it, or a token's scores would depend on
// the batch. So that is decided for this many rows, and only more than these may take bfloat16 products in its place.
constexpr int64_t kUsualRows = 32;

bool suits(const MatrixKernel& kernel, const ProductNeeds& needs) {
  const FormatInfo input = info(kernel.input);
  const FormatInfo stored = info(needs.weights.format);
  if (input.is_integer() != info(needs.input).is_integer() || input.bits < info(needs.input).bits) return false;
  if (kernel.needs_bounded_pairs && needs.weights.pair_sum > kMaxPairSum) return false;
  if (kernel.parts > 1 && (needs.least_parts == 0 || kernel.parts < needs.least_parts)) return false;
  if (needs.weights.group_size == 0 && kernel.weights == stored.format) return true;
  if (needs.weights.group_size == 0 && stored.format == Format::Float32) return kernel.pack_weights != nullptr;
  if (kernel.weights == Format::Float32) return true;
  return kernel.widen_weights != nullptr && stored.is_integer() && stored.bits < info(kernel.weights).bits;
}

}  // namespace

ProductNeeds float_needs(int64_t rows, int64_t columns, int64_t depth, const LayerOptions& options) {
  const bool is_batch_invariant = info(options.products).is_integer() && rows <= kUsualRows;
  return {rows,
          columns,
          depth,
          options.prepacked ? options.weights : WeightType(),
          is_batch_invariant ? Format::Float32 : as_float(options.products),
          options.least_parts};
}

double cycles_of(const MatrixKernel& kernel, const ProductNeeds& needs) {
  if (!suits(kernel, needs)) return std::numeric_limits<double>::infinity();
  const auto rows = static_cast<double>(round_up(needs.rows, kernel.row_alignment));
  const auto columns = static_cast<double>(round_up(needs.columns, kernel.column_alignment));
  const auto depth = static_cast<double>(round_up(needs.depth, int64_t{kernel.depth_alignment} * kernel.step_words));
  double conversions = kernel.weights != needs.weights.format ? columns * kConversionCycles : 0;
  if (kernel.parts > 1) {
    conversions += (rows + columns) * kernel.parts * kSplitCycles;
  } else if (kernel.pack_input != nullptr) {
    conversions += rows * kConversionCycles;
  }
  const double stores = kernel.row_alignment > 1 ? rows * columns * kStoredSumCycles : 0;
  return rows * columns * depth / kernel.rate + (conversions * depth + stores) / kernel.column_alignment;
}

const MatrixKernel& choose_matrix_kernel(const ProductNeeds& needs, const Microkernels& micro) {
  return *std::ranges::min_element(std::span(micro.matrix_kernels, micro.matrix_kernel_count), {},
                                   [&](const MatrixKernel& kernel) { return cycles_of(kernel, needs); });
}

const DynamicKernel* choose_dynamic_kernel(int64_t rows, int64_t columns, int64_t depth, const LayerOptions& options,
                                           const Microkernels& micro) {
  const WeightType& type = options.weights;
  if (!info(options.products).is_integer() || !options.prepacked || type.has_zero_points) return nullptr;
  const std::span kernels(micro.dynamic_kernels, micro.dynamic_kernel_count);
  const auto kernel = std::ranges::find(kernels, type.format, &DynamicKernel::weights);
  if (kernel == kernels.end() || type.group_size % kernel->group_size != 0 ||
      (kernel->needs_bounded_pairs && type.pair_sum > kMaxPairSum) ||
      (info(type.format).per_element() > 1 && depth % kernel->group_size != 0)) {
    return nullptr;
  }
  const auto width = static_cast<double>(round_up(columns, micro.lanes));
  const auto grouped = static_cast<double>(round_up(depth, kernel->group_size));
  const auto cycles_for = [&](int64_t count) {
    return static_cast<double>(count + 1) * width * static_cast<double>(depth) / kernel->rate +
           static_cast<double>(count) * (grouped * kDynamicCycles + width * kStoredSumCycles) / micro.lanes;
  };
  if (cycles_for(kUsualRows) >= cycles_of(micro.float_kernel(), float_needs(kUsualRows, columns, depth, options)))
    return nullptr;
  const ProductNeeds needs = float_needs(rows, columns, depth, options);
  const MatrixKernel& rival = choose_matrix_kernel(needs, micro);
  return rows > kUsualRows && rival.step_words >= kMaxLanes && cycles_of(rival, needs) < cycles_for(rows) ? nullptr
                                                                                                          : &*kernel;
}

}  // namespace kiln::kernels
