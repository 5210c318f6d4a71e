#pragma once

#include "kernels/gemm/contraction.h"

namespace kiln::kernels {

/// A product with the transpose of a linear layer's weights, as in its backward pass, which reads that layer's own
/// packing. B is one dense [depth, columns] matrix, and the groups of `options.weights` run along its columns.
std::unique_ptr<Layer> plan_transposed_gemm(const Contraction& shape, const LayerOptions& options,
                                            const CpuContext& cpu);

}  // namespace kiln::kernels
