#pragma once

#include <cstring>
#include <unordered_map>

#include "kiln/tensor.h"

namespace kiln::exporting {

/// Finds the tensors that were made apart but are equal, such as one weight laid out anew for each of its readers.
class TensorPool {
 public:
  /// The first tensor given here that has this one's type and bytes.
  Tensor shared(const Tensor& tensor) {
    constexpr int64_t kHashedBytes = 4096;
    const size_t hash = std::hash<std::string_view>()(
        std::string_view(tensor.data<char>(), std::min(tensor.byte_size(), kHashedBytes)));
    for (auto [entry, end] = tensors_.equal_range(hash); entry != end; ++entry) {
      const Tensor& other = entry->second;
      if (other.dtype() != tensor.dtype() || other.shape() != tensor.shape()) continue;
      if (other.bytes() == tensor.bytes() || tensor.size() == 0 ||
          std::memcmp(other.bytes(), tensor.bytes(), tensor.byte_size()) == 0)
        return other;
    }
    return tensors_.emplace(hash, tensor)->second;
  }

 private:
  std::unordered_multimap<size_t, Tensor> tensors_;
};

}  // namespace kiln::exporting
