#pragma once

#include "export/common/tensor_pool.h"
#include "export/onnx/document.h"

namespace kiln::onnx {

constexpr int kMinOpset = 13;
constexpr int kMaxOpset = 24;

/// Leaves only the operators, and the dtypes of each, that both this opset and ONNX Runtime's CPU kernels have.
RewriteRule lowering_rule(int opset);

/// The method's state follows its own inputs, and the new state its own results. Equal constants are one tensor
/// in all the documents that share a `pool`.
Document translate(Method method, const State& state, int opset, exporting::TensorPool& pool);

}  // namespace kiln::onnx
