#pragma once

#include <cstdint>
#include <string_view>

namespace kiln {

enum class DType : uint8_t { Bool, UInt8, Int8, Int16, Int32, Int64, Float16, BFloat16, Float32, Float64 };

/// Bytes in one element.
int64_t size_of(DType dtype);

/// PyTorch's name for it, such as "float32".
std::string_view name_of(DType dtype);

/// The inverse of `name_of`. Throws UnsupportedError for any other name.
DType dtype_named(std::string_view name);

constexpr bool is_floating(DType dtype) { return dtype >= DType::Float16; }

}  // namespace kiln
