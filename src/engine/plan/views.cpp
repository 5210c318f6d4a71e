#include "engine/plan/views.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/strided.h"

namespace kiln::engine {
namespace {

struct Factor {
  Dim size;
  Dim stride;
};

// For each axis of the shape, the source's axes or parts of axes that make it up.
std::optional<std::vector<std::vector<Factor>>> factors_by_axis(const Regrouped& value) {
  std::vector<Factor> remaining;
  for (size_t axis = 0; axis < value.source.shape.size(); ++axis) {
    const Factor factor{value.source.shape[axis], value.source.strides[axis]};
    if (factor.size == 1) continue;
    if (!remaining.empty() && remaining.back().stride == factor.stride * factor.size) {
      remaining.back() = {remaining.back().size * factor.size, factor.stride};
    } else {
      remaining.push_back(factor);
    }
  }
  std::vector<std::vector<Factor>> groups(value.shape.size());
  for (size_t axis = groups.size(); axis-- > 0;) {
    for (Dim wanted = value.shape[axis]; wanted != 1;) {
      if (remaining.empty()) return std::nullopt;
      Factor& inner = remaining.back();
      if (const auto rest = divide_exactly(wanted, inner.size)) {
        groups[axis].insert(groups[axis].begin(), inner);
        wanted = *rest;
        remaining.pop_back();
      } else if (const auto left = divide_exactly(inner.size, wanted)) {
        groups[axis].insert(groups[axis].begin(), {wanted, inner.stride});
        inner = {*left, inner.stride * wanted};
        wanted = 1;
      } else {
        return std::nullopt;
      }
    }
  }
  if (!remaining.empty()) return std::nullopt;
  return groups;
}

}  // namespace

Sizes row_major(size_t rank) { return axis_range(0, static_cast<int64_t>(rank)); }

Sizes channels_last(int rank) { return with_innermost(row_major(rank), 1); }

Sizes taps_first(int rank) { return with_innermost(channels_last(rank), 0); }

Sizes with_innermost(Sizes order, int64_t axis) {
  std::erase(order, axis);
  order.push_back(axis);
  return order;
}

bool same_layout(const View& a, const View& b) {
  if (a.shape != b.shape || a.dtype != b.dtype) return false;
  for (size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] != 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool is_dense(const View& view, const Sizes& order) {
  return same_layout(view, {.dtype = view.dtype, .shape = view.shape, .strides = dense_strides(view.shape, order)});
}

bool is_contiguous_along(const View& view, size_t axis) { return view.shape[axis] == 1 || view.strides[axis] == 1; }

bool is_uniform(const View& view) {
  return same_layout(view, {.dtype = view.dtype, .shape = view.shape, .strides = Shape(view.shape.size(), 0)});
}

View permuted(const View& view, const Sizes& order) {
  View result = view;
  for (size_t i = 0; i < order.size(); ++i) {
    result.shape[i] = view.shape[order[i]];
    result.strides[i] = view.strides[order[i]];
  }
  return result;
}

View broadcasted(const View& view, const Shape& shape) {
  View result{view.buffer, view.dtype, view.offset, shape, Shape(shape.size(), 0)};
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] != 1) result.strides[axis + shape.size() - view.shape.size()] = view.strides[axis];
  }
  return result;
}

View sliced(View view, int64_t axis, const Dim& start, const Dim& size, int64_t step) {
  view.offset = view.offset + start * view.strides[axis];
  view.shape[axis] = size;
  view.strides[axis] = view.strides[axis] * step;
  return view;
}

std::optional<View> reshaped(const View& view, const Shape& shape) {
  std::optional<Shape> strides = reshaped_strides(view.shape, view.strides, shape);
  if (!strides) return std::nullopt;
  return View{view.buffer, view.dtype, view.offset, shape, *std::move(strides)};
}

std::optional<Regrouped> permuted(const Regrouped& value, const Sizes& order) {
  if (order == row_major(order.size())) return value;
  const auto groups = factors_by_axis(value);
  if (!groups) return std::nullopt;
  Regrouped result{{value.source.buffer, value.source.dtype, value.source.offset, {}, {}}, {}};
  for (int64_t axis : order) {
    result.shape.push_back(value.shape[axis]);
    for (const Factor& factor : (*groups)[axis]) {
      result.source.shape.push_back(factor.size);
      result.source.strides.push_back(factor.stride);
    }
  }
  return result;
}

}  // namespace kiln::engine
