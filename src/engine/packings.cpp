#include "engine/packings.h"

#include "core/elements.h"

namespace kiln::engine {

namespace {

Tensor widened(const Tensor& weights) {
  if (weights.dtype() == DType::Float32) return weights;
  Tensor wide = Tensor::empty(DType::Float32, weights.shape());
  read_elements(weights.dtype(), weights.bytes(), 1, weights.size(), wide.data<float>());
  return wide;
}

}  // namespace

bool Packings::is_finite(const Tensor& constant) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = finite_.try_emplace(constant.bytes(), constant, false);
  if (is_new) entry->second.second = all_finite(constant);
  return entry->second.second;
}

const float* Packings::packed(const Array& weights, const std::string& role, const kernels::Packer& packer) {
  const std::byte* source = weights.constant->bytes() + weights.offset * size_of(weights.dtype);
  const std::string key = message("{} {} {} {} {}", reinterpret_cast<uintptr_t>(source), weights.shape, weights.strides,
                                  role, packer.packing_name());
  const std::scoped_lock lock(mutex_);
  auto found = packings_.find(key);
  if (found == packings_.end()) {
    const Tensor packing = Tensor::empty(DType::Float32, {packer.packed_floats()});
    packer.pack(widened(*weights.constant).data<float>() + weights.offset, packing.data<float>());
    found = packings_.try_emplace(key, *weights.constant, packing).first;
  }
  return found->second.second.data<float>();
}

}  // namespace kiln::engine
