#pragma once

#include <algorithm>

#include "kiln/tensor.h"

namespace kiln {

Sizes row_major_strides(const Sizes& shape);

/// Loops over several arrays at once, outermost first: `strides[array][axis]` counts elements.
struct LoopNest {
  Sizes sizes;
  std::vector<Sizes> strides;

  /// The same walk with unit axes dropped and neighbours joined where every array allows it, then padded in front
  /// with unit axes up to `min_rank`.
  LoopNest merged(int min_rank) const;
};

/// The offset of position `index`, counted in row-major order over the first `rank` axes.
inline int64_t offset_at(int64_t index, const Sizes& sizes, const Sizes& strides, size_t rank) {
  int64_t offset = 0;
  for (size_t axis = rank; axis-- > 0 && index > 0;) {
    offset += index % sizes[axis] * strides[axis];
    index /= sizes[axis];
  }
  return offset;
}

inline int64_t offset_at(int64_t index, const Sizes& sizes, const Sizes& strides) {
  return offset_at(index, sizes, strides, sizes.size());
}

/// Writes the offsets of `count` positions, from `first` on. The nest needs at least one axis.
void list_offsets(const Sizes& sizes, const Sizes& strides, int64_t first, int64_t count, int64_t* offsets);

/// Copies `count` elements of `width` bytes; the steps count elements.
void copy_run(int64_t width, int64_t count, const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step);

void copy_strided(int64_t width, const Sizes& shape, const std::byte* from, const Sizes& from_strides, std::byte* to,
                  const Sizes& to_strides);

}  // namespace kiln
