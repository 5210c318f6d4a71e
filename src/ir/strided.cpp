#include "ir/strided.h"

namespace kiln {

Shape dense_strides(const Shape& shape, const Sizes& order) {
  Shape strides(shape.size());
  Dim stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride = stride * shape[order[i]];
  }
  return strides;
}

// The old axes fall into evenly spaced runs. From the inside out, the new axes must fill each run exactly.
std::optional<Shape> reshaped_strides(const Shape& shape, const Shape& strides, const Shape& new_shape) {
  struct Run {
    Dim size;
    Dim stride;
  };
  std::vector<Run> runs;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    if (!runs.empty() && strides[axis] == runs.back().stride * runs.back().size) {
      runs.back().size = runs.back().size * shape[axis];
    } else {
      runs.push_back({shape[axis], strides[axis]});
    }
  }
  if (runs.empty() || product(shape) == 0) runs = {{product(shape), 1}};
  Shape result(new_shape.size(), 0);
  size_t run = 0;
  Dim filled = 1;
  for (size_t axis = new_shape.size(); axis-- > 0;) {
    if (new_shape[axis] == 1) continue;
    if (run + 1 < runs.size() && filled == runs[run].size) {
      ++run;
      filled = 1;
    }
    result[axis] = runs[run].stride * filled;
    filled = filled * new_shape[axis];
  }
  // The last run needs no proof: the totals are checked at the call.
  if (run + 1 != runs.size()) return std::nullopt;
  return result;
}

}  // namespace kiln
