#pragma once

#include <span>

#include "kiln/tensor.h"

namespace kiln::generation {

/// The tensor itself if it has that dtype already.
Tensor converted(const Tensor& tensor, DType dtype);

/// Shares the memory of one index of the first axis, which it drops.
Tensor row_of(const Tensor& tensor, int64_t index);

Tensor vector_of(std::span<const int64_t> values);
Tensor scalar_of(int64_t value);

}  // namespace kiln::generation
