#include "core/strides.h"

#include <cstring>

namespace kiln {
namespace {

template <int64_t kWidth>
void copy_spaced(int64_t count, const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step * kWidth, from + i * from_step * kWidth, kWidth);
}

}  // namespace

Sizes row_major_strides(const Sizes& shape) {
  Sizes strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

LoopNest LoopNest::merged(int min_rank) const {
  LoopNest result{{}, std::vector<Sizes>(strides.size())};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1) continue;
    bool joins = !result.sizes.empty();
    for (size_t i = 0; joins && i < strides.size(); ++i) {
      joins = result.strides[i].back() == strides[i][axis] * sizes[axis];
    }
    if (joins) {
      result.sizes.back() *= sizes[axis];
      for (size_t i = 0; i < strides.size(); ++i) result.strides[i].back() = strides[i][axis];
    } else {
      result.sizes.push_back(sizes[axis]);
      for (size_t i = 0; i < strides.size(); ++i) result.strides[i].push_back(strides[i][axis]);
    }
  }
  while (std::ssize(result.sizes) < min_rank) {
    result.sizes.insert(result.sizes.begin(), 1);
    for (Sizes& array : result.strides) array.insert(array.begin(), 0);
  }
  return result;
}

void list_offsets(const Sizes& sizes, const Sizes& strides, int64_t first, int64_t count, int64_t* offsets) {
  const int64_t length = sizes.back();
  const int64_t step = strides.back();
  for (int64_t done = 0; done < count;) {
    const int64_t start = offset_at(first + done, sizes, strides);
    const int64_t run = std::min(count - done, length - (first + done) % length);
    for (int64_t i = 0; i < run; ++i) offsets[done + i] = start + i * step;
    done += run;
  }
}

void copy_run(int64_t width, int64_t count, const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step) {
  if (from_step == 1 && to_step == 1) {
    std::memcpy(to, from, count * width);
    return;
  }
  switch (width) {
    case 1: copy_spaced<1>(count, from, from_step, to, to_step); break;
    case 2: copy_spaced<2>(count, from, from_step, to, to_step); break;
    case 4: copy_spaced<4>(count, from, from_step, to, to_step); break;
    default: copy_spaced<8>(count, from, from_step, to, to_step);
  }
}

void copy_strided(int64_t width, const Sizes& shape, const std::byte* from, const Sizes& from_strides, std::byte* to,
                  const Sizes& to_strides) {
  const int64_t count = element_count(shape);
  const LoopNest nest = LoopNest{shape, {from_strides, to_strides}}.merged(1);
  for (int64_t i = 0; i < count; i += nest.sizes.back()) {
    copy_run(width, nest.sizes.back(), from + offset_at(i, nest.sizes, nest.strides[0]) * width, nest.strides[0].back(),
             to + offset_at(i, nest.sizes, nest.strides[1]) * width, nest.strides[1].back());
  }
}

}  // namespace kiln
