#include "kiln/tensor.h"

#include <cstring>

#include "core/format.h"
#include "core/memory.h"
#include "core/strides.h"

namespace kiln {

int64_t element_count(const Sizes& sizes) {
  // Empty axes are left out of the limit, so that no stride of an empty tensor overflows either.
  int64_t count = 1;
  bool empty = false;
  for (int64_t size : sizes) {
    require(size >= 0, "The shape {} has a negative size.", sizes);
    empty |= size == 0;
    const bool overflows = __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count);
    require(!overflows && count <= kMaxElements, "The shape {} passes the limit of 2^40 elements.", sizes);
  }
  return empty ? 0 : count;
}

Tensor::Tensor(DType dtype, Sizes shape, std::shared_ptr<std::byte> data)
    : dtype_(dtype), shape_(std::move(shape)), size_(element_count(shape_)), data_(std::move(data)) {
  require(rank() <= kMaxRank, "A tensor has {} dimensions; the limit is {}.", rank(), kMaxRank);
  if (!data_ && size_ == 0) data_ = allocate(0);
}

Tensor Tensor::empty(DType dtype, Sizes shape) {
  auto data = allocate(element_count(shape) * size_of(dtype));
  return {dtype, std::move(shape), std::move(data)};
}

Tensor Tensor::zeros(DType dtype, Sizes shape) {
  Tensor result = empty(dtype, std::move(shape));
  std::memset(result.bytes(), 0, result.byte_size());
  return result;
}

Tensor Tensor::borrow(DType dtype, Sizes shape, void* data) {
  return {dtype, std::move(shape), std::shared_ptr<std::byte>(std::shared_ptr<void>(), static_cast<std::byte*>(data))};
}

Tensor Tensor::gather(DType dtype, Sizes shape, const Sizes& strides, const void* data) {
  Tensor result = empty(dtype, std::move(shape));
  copy_strided(size_of(dtype), result.shape(), static_cast<const std::byte*>(data), strides, result.bytes(),
               row_major_strides(result.shape()));
  return result;
}

Tensor Tensor::clone() const {
  Tensor result = empty(dtype_, shape_);
  std::memcpy(result.bytes(), bytes(), byte_size());
  return result;
}

Tensor Tensor::reshaped(Sizes shape) const {
  require(element_count(shape) == size_, "Cannot reshape {} to {}.", shape_, shape);
  return {dtype_, std::move(shape), data_};
}

}  // namespace kiln
