#pragma once

#include <span>
#include <vector>

#include "ir/dim.h"

namespace kiln {

/// Ranks come from files, so an axis that is not there is a ShapeError and not a read out of bounds.
class Shape : public std::vector<Dim> {
 public:
  using vector::vector;

  Dim& operator[](size_t axis) { return data()[checked(axis)]; }
  const Dim& operator[](size_t axis) const { return data()[checked(axis)]; }
  Dim& front() { return (*this)[0]; }
  const Dim& front() const { return (*this)[0]; }
  Dim& back() { return (*this)[size() - 1]; }
  const Dim& back() const { return (*this)[size() - 1]; }
  void pop_back() { erase(begin() + static_cast<int64_t>(checked(size() - 1))); }

  Shape without_first(size_t count) const { return {end() - remaining(count), end()}; }
  Shape without_last(size_t count) const { return {begin(), begin() + remaining(count)}; }
  /// With `added` placed before the last `count` sizes.
  Shape with_before_last(size_t count, const Dim& added) const;

 private:
  size_t checked(size_t axis) const {
    if (axis >= size()) refuse_rank();
    return axis;
  }
  int64_t remaining(size_t count) const {
    if (count > size()) refuse_rank();
    return static_cast<int64_t>(size() - count);
  }
  [[noreturn]] void refuse_rank() const;
};

Dim product(std::span<const Dim> dims);
Shape to_shape(const Sizes& sizes);
Sizes evaluate(const Shape& shape, SymbolValues values);
bool is_static(const Shape& shape);

}  // namespace kiln
