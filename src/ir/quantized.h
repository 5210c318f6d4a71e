#pragma once

#include "ir/op.h"

namespace kiln {

/// The most terms that a sum of 8-bit products can have and still fit in 32 bits.
constexpr int64_t kMaxIntegerDepth = 65536;

/// The layer that a quantised one stands for. Any other operator is itself.
constexpr Op plain_form(Op op) {
  return op == Op::QuantizedMatMul ? Op::MatMul : (op == Op::QuantizedConv ? Op::Conv : op);
}

}  // namespace kiln
