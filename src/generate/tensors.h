#pragma once

#include <span>

#include "kiln/program.h"

namespace kiln::generation {

/// The tensor itself if it has that dtype already.
Tensor converted(const Tensor& tensor, DType dtype);

/// Shares the memory of one index of the first axis, which it drops.
Tensor row_of(const Tensor& tensor, int64_t index);

Tensor vector_of(std::span<const int64_t> values);
Tensor scalar_of(int64_t value);

/// Null if there is none.
const MethodSpec* method_named(const std::vector<MethodSpec>& methods, std::string_view name);

}  // namespace kiln::generation
