#include "ir/shape.h"

#include <algorithm>
#include <numeric>

namespace kiln {

Shape Shape::with_before_last(size_t count, const Dim& added) const {
  Shape longer = *this;
  longer.insert(longer.begin() + remaining(count), added);
  return longer;
}

void Shape::refuse_rank() const { fail<ShapeError>("the shape {} has too few axes", *this); }

Dim product(std::span<const Dim> dims) { return std::accumulate(dims.begin(), dims.end(), Dim(1), std::multiplies()); }

Shape to_shape(const Sizes& sizes) { return {sizes.begin(), sizes.end()}; }

Sizes evaluate(const Shape& shape, SymbolValues values) {
  Sizes sizes(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) sizes[axis] = shape[axis].evaluate(values);
  return sizes;
}

bool is_static(const Shape& shape) { return std::ranges::all_of(shape, &Dim::is_constant); }

}  // namespace kiln
