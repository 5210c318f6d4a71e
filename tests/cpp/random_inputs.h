#pragma once

#include "harness.h"

namespace kiln::testing {

constexpr DType kCommonDTypes[] = {DType::Bool, DType::UInt8, DType::Int32, DType::Int64, DType::Float32};

DType any_dtype(Case& test);

/// With many ties or with few, and perhaps special values.
Tensor awkward_numbers(Case& test, const Sizes& shape, DType dtype);

/// Of up to four axes, one of which may be long.
Sizes some_shape(Case& test);

/// Small whole numbers in any layout.
Value any_array(Case& test, const Sizes& shape, DType dtype);

Value random_indices(Case& test, const Sizes& shape, int64_t least, int64_t most);

}  // namespace kiln::testing
