#include "arrays.h"

namespace kiln::python {
namespace {

nb::dlpack::dtype numpy_dtype(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = is_floating(dtype) ? Code::Float : Code::Int;
  if (dtype == DType::Bool) code = Code::Bool;
  if (dtype == DType::UInt8 || dtype == DType::BFloat16) code = Code::UInt;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

DType kiln_dtype(nb::dlpack::dtype wanted) {
  for (auto code = static_cast<int>(DType::Float64); code >= 0; --code) {
    if (numpy_dtype(static_cast<DType>(code)) == wanted) return static_cast<DType>(code);
  }
  throw InputError("An array has a dtype that Kiln lacks.");
}

}  // namespace

BorrowedWeight borrow_weight(const AnyArray& array) {
  return {kiln_dtype(array.dtype()),
          {array.shape_ptr(), array.shape_ptr() + array.ndim()},
          {array.stride_ptr(), array.stride_ptr() + array.ndim()},
          array.data()};
}

// Python has already made sure that an input which the program changes is writable.
Tensor borrow(const DenseArray& array) {
  return Tensor::borrow(kiln_dtype(array.dtype()), {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                        const_cast<void*>(array.data()));
}

std::vector<Tensor> borrow(const std::vector<DenseArray>& arrays) {
  std::vector<Tensor> tensors;
  tensors.reserve(arrays.size());
  for (const DenseArray& array : arrays) tensors.push_back(borrow(array));
  return tensors;
}

nb::object to_numpy(const Tensor& tensor) {
  const nb::capsule owner(new Tensor(tensor), [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return nb::ndarray<nb::numpy>(tensor.bytes(), shape.size(), shape.data(), owner, nullptr, numpy_dtype(tensor.dtype()))
      .cast();
}

nb::list to_numpy(const std::vector<Tensor>& tensors) {
  nb::list arrays;
  for (const Tensor& tensor : tensors) arrays.append(to_numpy(tensor));
  return arrays;
}

nb::dict to_numpy(const std::map<std::string, Tensor>& tensors) {
  nb::dict arrays;
  for (const auto& [name, tensor] : tensors) arrays[nb::str(name.data(), name.size())] = to_numpy(tensor);
  return arrays;
}

}  // namespace kiln::python
