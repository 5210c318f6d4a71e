#pragma once

#include <map>
#include <mutex>

#include "engine/plan.h"
#include "kernels/layer.h"

namespace kiln::engine {

/// Constant weights in the forms that kernels want, made on first use and shared by every binding and method.
class Packings {
 public:
  bool is_finite(const Tensor& constant);
  /// `role` names whatever else decides how the layer reads these weights.
  const float* packed(const Array& weights, const std::string& role, const kernels::Packer& packer);

 private:
  std::mutex mutex_;
  // Each entry keeps its constant alive, so that the address stays its own.
  std::map<const std::byte*, std::pair<Tensor, bool>> finite_;
  std::map<std::string, std::pair<Tensor, Tensor>> packings_;
};

}  // namespace kiln::engine
