#include "generate/tensors.h"

#include <algorithm>

#include "core/elements.h"

namespace kiln::generation {

Tensor converted(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  if (is_floating(tensor.dtype())) return tensor_of(dtype, tensor.shape(), elements_of<float>(tensor));
  return tensor_of(dtype, tensor.shape(), elements_of<int64_t>(tensor));
}

Tensor row_of(const Tensor& tensor, int64_t index) {
  std::byte* first = tensor.bytes() + index * (tensor.byte_size() / tensor.shape()[0]);
  return {tensor.dtype(), Sizes(tensor.shape().begin() + 1, tensor.shape().end()), {tensor.memory(), first}};
}

Tensor vector_of(std::span<const int64_t> values) {
  Tensor tensor = Tensor::empty(DType::Int64, {std::ssize(values)});
  std::ranges::copy(values, tensor.data<int64_t>());
  return tensor;
}

Tensor scalar_of(int64_t value) { return vector_of({&value, 1}).reshaped({}); }

}  // namespace kiln::generation
