#pragma once

#include "export/onnx/document.h"

namespace kiln::onnx {

constexpr int kMinOpset = 13;
constexpr int kMaxOpset = 24;

/// Leaves only the operators, and the dtypes of each, that both this opset and ONNX Runtime's CPU kernels have.
RewriteRule lowering_rule(int opset);

/// The method's state follows its own inputs, and the new state its own results.
Document translate(Method method, const State& state, int opset);

}  // namespace kiln::onnx
