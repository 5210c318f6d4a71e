#pragma once

#include "kernels/runtime/microkernels.h"

namespace kiln::kernels {

/// A product, and the formats that it allows.
struct ProductNeeds {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  /// How the weights are stored.
  Format weights = Format::Float32;
  /// The narrowest float that both operands may be rounded to or, if it is an integer, what the input holds already.
  Format input = Format::Float32;
};

/// The kernel that should finish first, counting the conversions that it needs, of those that are accurate enough.
const MatrixKernel& choose_matrix_kernel(const ProductNeeds& needs, const Microkernels& micro);

}  // namespace kiln::kernels
