#include "kernels/resample/overlap_add.h"

#include "kernels/runtime/strided_loop.h"

namespace kiln::kernels {

OverlapAdd::OverlapAdd(LoopNest planes, const LoopNest& windows, int64_t plane_size, const CpuContext& cpu)
    : cpu_(cpu), planes_(std::move(planes)), plane_size_(plane_size) {
  // The longest axes go innermost, but first of all one that is whole vectors on both sides.
  const auto merit = [&](size_t axis) {
    const bool is_vector =
        windows.strides[0][axis] == 1 && windows.strides[1][axis] == 1 && windows.sizes[axis] >= cpu.micro->lanes;
    return is_vector ? kMaxElements : windows.sizes[axis];
  };
  std::vector<size_t> order = axes_of(windows);
  std::ranges::stable_sort(order, {}, merit);
  windows_ = reordered(windows, order);
}

void OverlapAdd::run(const float* windows, float* planes) const {
  const size_t rank = windows_.sizes.size() - 2;
  const int64_t count = element_count(planes_.sizes);
  const int64_t elements = element_count(windows_.sizes);
  const int64_t blocks = elements == 0 ? 0 : elements / (windows_.sizes[rank] * windows_.sizes.back());
  const Sizes& from = windows_.strides[0];
  const Sizes& to = windows_.strides[1];
  cpu_.split(count, static_cast<double>(count * (elements + plane_size_)) / 2, [&](Range range, int) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      const float* own = windows + offset_at(index, planes_.sizes, planes_.strides[0]);
      float* plane = planes + index * plane_size_;
      std::fill_n(plane, plane_size_, 0.0F);
      for (int64_t block = 0; block < blocks; ++block) {
        cpu_.micro->lookups->add_block({{own + offset_at(block, windows_.sizes, from, rank), from[rank], from.back()},
                                        {plane + offset_at(block, windows_.sizes, to, rank), to[rank], to.back()},
                                        windows_.sizes[rank],
                                        windows_.sizes.back()});
      }
    }
  });
}

}  // namespace kiln::kernels
