#pragma once

#include <vector>

#include "kiln/tensor.h"

namespace kiln {

/// Reads `count` elements of any dtype, `step` elements apart, as `Number`: float, double or int64_t.
template <class Number>
void read_elements(DType dtype, const std::byte* from, int64_t step, int64_t count, Number* to);

/// Writes with PyTorch's conversions: integers wrap, floats round to nearest, anything but zero is true.
template <class Number>
void write_elements(const Number* from, int64_t count, DType dtype, std::byte* to, int64_t step);

template <class Number>
std::vector<Number> elements_of(const Tensor& tensor) {
  std::vector<Number> values(tensor.size());
  read_elements(tensor.dtype(), tensor.bytes(), 1, tensor.size(), values.data());
  return values;
}

template <class Number>
Tensor tensor_of(DType dtype, Sizes shape, const std::vector<Number>& values) {
  Tensor result = Tensor::empty(dtype, {std::ssize(values)}).reshaped(std::move(shape));
  write_elements(values.data(), result.size(), dtype, result.bytes(), 1);
  return result;
}

bool all_finite(const Tensor& tensor);

/// Whether it has elements, and all have the same bits.
bool is_uniform(const Tensor& tensor);
/// Copies of one element. Zeros take no memory until they are written.
Tensor filled(DType dtype, Sizes shape, const std::byte* element);

}  // namespace kiln
