#pragma once

#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {

template <int kCount>
struct Vectors {};

/// Calls `body(Vectors<n>(), first, part)` over `count` elements, in runs of as many vectors as keep the arithmetic
/// units busy. Only a run of one vector may be a part of one.
template <class Body>
KILN_INLINE void for_each_run_of_vectors(int64_t count, Body body) {
  constexpr int64_t kLong = 8 * int64_t{kLanes};
  int64_t first = 0;
  for (; first + kLong <= count; first += kLong) body(Vectors<8>(), first, Part(kLanes));
  if (first + kLong / 2 <= count) {
    body(Vectors<4>(), first, Part(kLanes));
    first += kLong / 2;
  }
  for (; first < count; first += kLanes) body(Vectors<1>(), first, Part(count - first));
}

KILN_INLINE Ints load_ints(const int32_t* from) {
  Ints v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

}  // namespace kiln::kernels::KILN_ISA
