#pragma once

#include "kernels/gemm/layer.h"

namespace kiln::kernels {

/// A product, and the formats that it allows.
struct ProductNeeds {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  /// How the weights are stored.
  WeightType weights;
  /// The narrowest float that both operands may be rounded to or, if it is an integer, what the input holds already.
  Format input = Format::Float32;
  /// As in `LayerOptions`.
  int least_parts = 0;
};

/// What a layer's options allow a product in floats.
ProductNeeds float_needs(int64_t rows, int64_t columns, int64_t depth, const LayerOptions& options);

/// The kernel that should finish first, counting the conversions that it needs, of those that are accurate enough.
const MatrixKernel& choose_matrix_kernel(const ProductNeeds& needs, const Microkernels& micro);
/// Its estimate, in one core's cycles. That is infinite if no kernel takes such integers, and the choice is then the
/// first.
double cycles_of(const MatrixKernel& kernel, const ProductNeeds& needs);

/// Null unless the options allow one, and it should beat products in floats.
const DynamicKernel* choose_dynamic_kernel(int64_t rows, int64_t columns, int64_t depth, const LayerOptions& options,
                                           const Microkernels& micro);

}  // namespace kiln::kernels
