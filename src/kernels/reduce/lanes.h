#pragma once

#include "kernels/runtime/cpu_context.h"
#include "kiln/tensor.h"

namespace kiln::kernels {

/// A dense array as [outer, length, inner]. A lane is one run along the middle axis.
struct Lanes {
  DType dtype;
  int64_t outer;
  int64_t length;
  int64_t inner;

  int64_t count() const { return outer * inner; }
  double elements() const { return static_cast<double>(outer * length * inner); }
  /// Where a lane starts, if each is `size` long.
  int64_t start_of(int64_t lane, int64_t size) const { return lane / inner * size * inner + lane % inner; }
};

/// Calls `body` with a number of `dtype`, which is float32, float64 or int64.
template <class Body>
void with_wide_type(DType dtype, const Body& body) {
  if (dtype == DType::Float32) return body(float{});
  dtype == DType::Float64 ? body(double{}) : body(int64_t{});
}

inline const NumberKernels& kernels_for(DType dtype, const Microkernels& micro) {
  if (dtype == DType::Float32) return micro.float32;
  return dtype == DType::Float64 ? micro.float64 : micro.int64;
}

}  // namespace kiln::kernels
