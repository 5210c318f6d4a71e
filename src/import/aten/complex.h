#pragma once

#include "import/rules.h"
#include "ir/fourier.h"

namespace kiln::aten {

inline Results results_of(const Complex& z) { return {z.real, z.imaginary_or_zero()}; }

/// With a last axis of the two parts, as `view_as_real` gives.
inline Value as_pairs(const Complex& z) {
  return concat({unsqueeze(z.real, -1), unsqueeze(z.imaginary_or_zero(), -1)}, -1);
}

/// A tensor or a number, real or complex, with parts of `dtype`.
Complex complex_operand(const AtenCall& call, std::string_view name, DType dtype);

}  // namespace kiln::aten
