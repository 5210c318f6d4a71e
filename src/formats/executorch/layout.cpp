#include "formats/executorch/layout.h"

#include "core/format.h"

namespace kiln::pte {
namespace {

constexpr std::pair<DType, int8_t> kCodes[] = {
    {DType::UInt8, 0},   {DType::Int8, 1},    {DType::Int16, 2},   {DType::Int32, 3}, {DType::Int64, 4},
    {DType::Float16, 5}, {DType::Float32, 6}, {DType::Float64, 7}, {DType::Bool, 11}, {DType::BFloat16, 15}};

}  // namespace

int8_t code_of(DType dtype) {
  for (const auto& [known, code] : kCodes) {
    if (known == dtype) return code;
  }
  fail<UnsupportedError>("ExecuTorch has no {} tensors.", dtype);
}

std::optional<DType> dtype_with_code(int64_t code) {
  for (const auto& [dtype, known] : kCodes) {
    if (known == code) return dtype;
  }
  return std::nullopt;
}

Bytes part_of(const Bytes& whole, uint64_t offset, uint64_t size) {
  const auto available = static_cast<uint64_t>(whole.size());
  require<FileError>(offset <= available && size <= available - offset, "{} bytes at {} do not lie within {}", size,
                     offset, available);
  return {DType::UInt8, {static_cast<int64_t>(size)}, {std::make_shared<Bytes>(whole), whole.bytes() + offset}};
}

Tensor tensor_in(const Bytes& bytes, DType dtype, const Sizes& shape) {
  Bytes used = part_of(bytes, 0, element_count(shape) * size_of(dtype));
  if (dtype == DType::Bool || reinterpret_cast<uintptr_t>(used.bytes()) % size_of(dtype) != 0) used = used.clone();
  // Kernels count on a truth value being 0 or 1.
  for (int64_t i = 0; dtype == DType::Bool && i < used.size(); ++i) used.data<bool>()[i] = used.data<uint8_t>()[i] != 0;
  return {dtype, shape, {std::make_shared<Bytes>(used), used.bytes()}};
}

}  // namespace kiln::pte
