#include "engine/packings.h"

#include "core/elements.h"

namespace kiln::engine {

bool Packings::is_finite(const Tensor& constant) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = finite_.try_emplace(constant.bytes(), constant, false);
  if (is_new) entry->second.second = all_finite(constant);
  return entry->second.second;
}

const float* Packings::packed(const Array& weights, const std::string& role, const kernels::Layer& layer) {
  const float* source = weights.constant->data<float>() + weights.offset;
  const std::string key = message("{} {} {} {} {}", reinterpret_cast<uintptr_t>(source), weights.shape, weights.strides,
                                  role, layer.packing_name());
  const std::scoped_lock lock(mutex_);
  auto found = packings_.find(key);
  if (found == packings_.end()) {
    const Tensor packing = Tensor::empty(DType::Float32, {layer.packed_floats()});
    layer.pack(source, packing.data<float>());
    found = packings_.try_emplace(key, *weights.constant, packing).first;
  }
  return found->second.second.data<float>();
}

}  // namespace kiln::engine
