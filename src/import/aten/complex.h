#pragma once

#include "import/rules.h"
#include "ir/fourier.h"

namespace kiln::aten {

inline Results results_of(const Complex& z) { return {z.real, z.imaginary_or_zero()}; }

/// A tensor or a number, real or complex, with parts of `dtype`.
Complex complex_operand(const AtenCall& call, std::string_view name, DType dtype);

}  // namespace kiln::aten
