#pragma once

#include <cstdint>
#include "core/integers.h"
#include "core/number_format.h"

// What all families of microkernels share: blocks of memory, their copies, and the epilogue.
namespace kiln::kernels {

constexpr int kMaxLanes = 16;
constexpr int64_t kFloatBytes = sizeof(float);

enum class Activation : uint8_t { None, Clamp, Sigmoid, Silu, Gelu, GeluTanh, HardSwish };

/// What happens to a sum on its way out: `activation(sum * scale * scales + bias + addend)`.
struct Epilogue {
  const float* bias = nullptr;    // one for each column
  const float* addend = nullptr;  // laid out like the result, and may be the same memory
  Activation activation = Activation::None;
  float min = 0;
  float max = 0;
  float scale = 1;
  const float* scales = nullptr;  // one for each column
};

/// Rows that start at `first + offsets[row]` or, with no table, at `first + row * stride`.
template <class T>
struct Rows {
  T* first;
  int64_t stride;
  const int64_t* offsets = nullptr;

  // NOLINTNEXTLINE(google-explicit-constructor): floats are words
  [[gnu::always_inline]] operator Rows<const void>() const
    requires(!__is_same(T, const void))
  {
    return {first, stride, offsets};
  }
};

/// Memory that the next call will read: `count` pieces of `bytes`, `stride` bytes apart.
struct Prefetch {
  const void* first = nullptr;
  int64_t bytes = 0;
  int64_t count = 1;
  int64_t stride = 0;
};

/// A grid of pixels whose channels are contiguous.
template <class T>
struct Pixels {
  T* first;
  int64_t row_stride;
  int64_t column_stride;
};

/// `to[row * to_stride + column] = from[row * row_stride + column * column_stride]`
struct BlockCopy {
  const float* from;
  int64_t row_stride;
  int64_t column_stride;
  int64_t rows;
  int64_t columns;
  float* to;
  int64_t to_stride;
  /// Whether to fill each row up to whole vectors with zeros.
  bool pad = false;
};

/// The same for rows of contiguous numbers in a format of whole bytes, whose stride counts numbers.
struct BlockWidening {
  Format format;
  Rows<const void> from;
  int64_t rows;
  int64_t columns;
  Rows<float> to;
  bool pad = false;
};

}  // namespace kiln::kernels
