#include "formats/executorch/program.h"
#include <algorithm>

namespace kiln::pte {

int64_t bytes_of(const TensorValue& tensor) { return element_count(tensor.sizes) * size_of(tensor.dtype); }

std::vector<int> with_items(const std::vector<Value>& values, const std::vector<int>& ids) {
  std::vector<int> all;
  for (const int id : ids) {
    const auto* tensors = std::get_if<TensorList>(&values[id]);
    const auto* integers = std::get_if<IntegerList>(&values[id]);
    if (tensors == nullptr && integers == nullptr) {
      all.push_back(id);
      continue;
    }
    std::ranges::copy_if(tensors != nullptr ? tensors->ids : integers->ids, std::back_inserter(all),
                         [](int item) { return item >= 0; });
  }
  return all;
}

}  // namespace kiln::pte
