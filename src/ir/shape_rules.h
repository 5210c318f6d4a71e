#pragma once

#include "ir/op.h"

namespace kiln {

/// NumPy's rule, where only a literal 1 stretches.
Shape broadcast_shapes(const Shape& a, const Shape& b);

namespace rules {

using Rule = Type(const Signature&);

// shape_rules.cpp
Rule declared, constant, size, iota, random;
Rule arithmetic, floating, bitwise, cast, comparison, where, same_types, clamp, sign_bit;
Rule reduction, selecting_reduction, arg_reduction, scan, arg_sort;
Rule reshape, permute, broadcast, slice, update_slice, concat, pad;
Rule check_index, take, put, gather, scatter, scatter_reduce, non_max_suppression;

// selection.cpp
Rule search_sorted, true_positions;

// control.cpp
Rule measure, cond, loop;

// layer_rules.cpp
Rule matmul, conv, conv_transpose, conv_weight_grad;
Rule max_pool, max_pool_index, max_pool_grad, avg_pool, avg_pool_grad;
Rule softmax, layer_norm, rms_norm, normalize, attention, resize, layer_norm_grad, attention_grad, attention_log_sum;

// recurrence.cpp
Rule recurrence, recurrence_grad;

// quantized.cpp
Rule quantize, dequantize;

template <class... Args>
void expect(bool condition, detail::Pattern<Args...> pattern, const Args&... arguments) {
  require<ShapeError, Args...>(condition, pattern, arguments...);
}

void expect_shape(const Shape& actual, const Shape& expected);
/// Returns the dtype that all operands share.
DType common_dtype(const Signature& node);
DType common_floating_dtype(const Signature& node);
int axis_of(const Signature& node);

}  // namespace rules
}  // namespace kiln
