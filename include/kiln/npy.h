#pragma once

#include <string>

#include "kiln/tensor.h"

namespace kiln {

/// Reads a NumPy .npy file of plain little-endian numbers, in either order. Throws FileError for any other.
Tensor load_npy(const std::string& path);

/// Replaces the file atomically. NumPy has no bfloat16, so that is written as float32.
void save_npy(const Tensor& tensor, const std::string& path);

}  // namespace kiln
