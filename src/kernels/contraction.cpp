#include "kernels/contraction.h"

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

std::unique_ptr<Layer> plan_contraction(const Contraction& shape, const LayerOptions& options, const Machine& machine) {
  if (auto layer = plan_row_product(shape, options, machine)) return layer;
  return plan_gemm(shape, options, machine);
}

}  // namespace kiln::kernels
