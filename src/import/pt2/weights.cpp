#include "import/pt2/weights.h"

#include <algorithm>
#include <cstring>

#include "core/strides.h"

namespace kiln {
namespace {

Tensor value_of(const ExportedWeight& weight) {
  if (weight.owner && weight.strides == row_major_strides(weight.shape)) {
    return {weight.dtype, weight.shape, {weight.owner, weight.owner.get() + (weight.data - weight.owner.get())}};
  }
  return Tensor::gather(weight.dtype, weight.shape, weight.strides, weight.data);
}

bool same_contents(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && std::memcmp(a.bytes(), b.bytes(), a.byte_size()) == 0;
}

}  // namespace

std::string WeightTable::add(const std::string& name, const ExportedWeight& weight, StateEntry entry) {
  const auto [known, is_new] = names_.try_emplace({weight.data, weight.dtype, weight.shape, weight.strides}, name);
  std::string& chosen = known->second;
  if (is_new) {
    // Programs exported one by one each hold a copy; one name with the same contents is still one weight.
    entry.value = value_of(weight);
    while (state_.contains(chosen) && !same_contents(state_.at(chosen).value, entry.value)) chosen += '\'';
    state_.try_emplace(chosen, entry);
  }
  StateEntry& stored = state_.at(chosen);
  stored.requires_grad |= entry.requires_grad;
  for (const std::string& key : entry.keys) {
    if (std::ranges::count(stored.keys, key) == 0) stored.keys.push_back(key);
  }
  return chosen;
}

void WeightTable::require_own_memory(const std::string& name) const {
  const auto end_of = [](const auto& key) {
    const auto& [data, dtype, shape, strides] = key;
    const int64_t count = element_count(shape);
    return count == 0 ? data : data + (offset_at(count - 1, shape, strides) + 1) * size_of(dtype);
  };
  for (const auto& [key, owner] : names_) {
    if (owner != name) continue;
    for (const auto& [other_key, other] : names_) {
      require<UnsupportedError>(
          other == name || std::get<0>(other_key) >= end_of(key) || std::get<0>(key) >= end_of(other_key),
          "The model changes '{}', which shares memory with '{}'. Give each its own with clone().", name, other);
    }
  }
}

}  // namespace kiln
