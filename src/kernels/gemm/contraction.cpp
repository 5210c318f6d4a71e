#include "kernels/gemm/contraction.h"

#include "core/format.h"

namespace kiln::kernels {

Walk::Walk(const std::vector<Axis>& axes, int64_t Axis::* array) {
  LoopNest nest{{}, {{}}};
  for (const Axis& axis : axes) {
    nest.sizes.push_back(axis.size);
    nest.strides[0].push_back(axis.*array);
  }
  nest = nest.merged(1);
  sizes_ = std::move(nest.sizes);
  strides_ = std::move(nest.strides[0]);
  count_ = element_count(sizes_);
}

std::string Walk::text() const { return count_ == 1 ? "once" : message("{} by {}", sizes_, strides_); }

std::unique_ptr<Layer> plan_contraction(const Contraction& shape, const LayerOptions& options, const CpuContext& cpu) {
  if (auto layer = plan_dynamic_gemm(shape, options, cpu)) return layer;
  if (auto layer = plan_gemv(shape, options, cpu)) return layer;
  return plan_gemm(shape, options, cpu);
}

}  // namespace kiln::kernels
