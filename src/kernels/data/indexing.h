#pragma once

#include "core/strides.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::kernels {

/// Elements that stand for those of a table, at the same place but for one axis, where an index gives the place.
struct IndexedShape {
  DType dtype;
  Sizes shape;
  int64_t axis;
  /// The table's size along that axis.
  int64_t extent;
  Sizes table_strides;
  Sizes index_strides;
  Sizes element_strides;
};

/// What a scatter makes of an element and the one that it meets in the table. NaN wins a maximum and a minimum.
enum class Meeting : uint8_t { Replace, Add, Multiply, Max, Min };

/// Gathers and scatters in any layout. Where one index serves a whole run of elements, the run is copied at once.
class Indexing {
 public:
  /// The loops follow the layout of whichever side is written.
  Indexing(const IndexedShape& shape, bool writes_table, const CpuContext& cpu);

  static bool can_scatter(DType dtype, Meeting meeting);

  bool are_in_range(const int64_t* indices) const;
  void gather(const void* table, const int64_t* indices, void* elements) const;
  /// Where an index repeats, the elements arrive in order.
  void scatter(void* table, const int64_t* indices, const void* elements, Meeting meeting) const;

 private:
  template <class T>
  void gather_as(const T* table, const int64_t* indices, T* elements) const;
  template <Meeting kMeeting, class T>
  void scatter_as(T* table, const int64_t* indices, const T* elements) const;
  double cycles() const;

  CpuContext cpu_;
  DType dtype_;
  int64_t count_;
  int64_t extent_;
  int64_t axis_stride_;
  /// How many stretches of the loops reach different parts of the table whatever the indices.
  int64_t blocks_ = 1;
  /// Over the table, the indices and the elements.
  LoopNest nest_;
  LoopNest distinct_indices_;
};

}  // namespace kiln::kernels
