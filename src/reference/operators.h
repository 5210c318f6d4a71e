#pragma once

#include <span>

#include "core/elements.h"
#include "core/strides.h"
#include "ir/op.h"

namespace kiln::reference {

/// An operator whose shape rule has passed, and the uninitialised result to fill.
struct Call {
  Op op;
  const Attributes& attributes;
  std::span<const Tensor> operands;
  const Tensor& result;

  const Tensor& operator[](size_t index) const { return operands[index]; }
  int axis() const { return static_cast<int>(attributes.integer("axis")); }

  template <class Number>
  void store(const std::vector<Number>& values) const {
    write_elements(values.data(), result.size(), result.dtype(), result.bytes(), 1);
  }
};

/// Calls `body` with the number type that holds every value of `dtype`.
template <class Body>
void with_number_type(DType dtype, Body body) {
  is_floating(dtype) ? body(double{}) : body(int64_t{});
}

/// Integer arithmetic wraps, as PyTorch's does.
inline double plus(double a, double b) { return a + b; }
inline double times(double a, double b) { return a * b; }
inline int64_t plus(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) + b); }
inline int64_t times(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) * b); }

/// Strides that read `shape` as though it were broadcast to `rank` axes.
Sizes broadcast_strides(const Sizes& shape, size_t rank);

/// The offset of every position of `shape`, in row-major order.
Sizes all_offsets(Sizes shape, Sizes strides);

void pointwise(const Call& call);
void reduction(const Call& call);
void along_axis(const Call& call);
void source(const Call& call);
void movement(const Call& call);
void indexing(const Call& call);
void matmul(const Call& call);
void convolution(const Call& call);
void pooling(const Call& call);
void non_max_suppression(const Call& call);

}  // namespace kiln::reference
