#pragma once

#include "harness.h"

namespace kiln::testing {

/// Integers reach both ends of their range, where a product that saturates would show. Half the time, bytes have the
/// bounded pairs that Kiln's quantiser gives them, and reach the ends of that bound.
Value numbers_of(Case& test, Format format, Sizes shape);

Tensor powers_of_two(Case& test, const Sizes& shape, const Sizes& exponents, DType dtype = DType::Float32);

/// A layer. Form 0 has bfloat16 weights, 1 has int8 ones, and 2 rounds its input too.
Value quantized(Case& test, Op op, int form, Value x, const Sizes& shape, const Attributes& attributes = {});

Attributes random_window(Case& test, int64_t groups);

}  // namespace kiln::testing
