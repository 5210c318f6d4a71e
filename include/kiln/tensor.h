#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kiln/dtype.h"

namespace kiln {

using Sizes = std::vector<int64_t>;

constexpr int kMaxRank = 16;
constexpr int64_t kMaxElements = int64_t{1} << 40;

/// The product of `sizes`. Throws if one is negative or the product passes kMaxElements.
int64_t element_count(const Sizes& sizes);

/// A dense row-major array. Copies share their elements; `clone` does not.
class Tensor {
 public:
  Tensor() = default;
  /// Over memory that `data` keeps alive.
  Tensor(DType dtype, Sizes shape, std::shared_ptr<std::byte> data);

  static Tensor empty(DType dtype, Sizes shape);
  static Tensor zeros(DType dtype, Sizes shape);
  /// Over the caller's memory, which must outlive the tensor and its copies.
  static Tensor borrow(DType dtype, Sizes shape, void* data);
  /// A copy of an array whose `strides` count elements.
  static Tensor gather(DType dtype, Sizes shape, const Sizes& strides, const void* data);

  bool defined() const { return data_ != nullptr; }
  DType dtype() const { return dtype_; }
  const Sizes& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t size() const { return size_; }
  int64_t byte_size() const { return size_ * size_of(dtype_); }

  const std::shared_ptr<std::byte>& memory() const { return data_; }
  std::byte* bytes() const { return data_.get(); }
  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(data_.get());
  }

  Tensor clone() const;
  /// The same elements under another shape.
  Tensor reshaped(Sizes shape) const;

 private:
  DType dtype_ = DType::Float32;
  Sizes shape_;
  int64_t size_ = 0;
  std::shared_ptr<std::byte> data_;
};

}  // namespace kiln
