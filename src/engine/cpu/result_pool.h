#pragma once

#include <memory>

#include "kiln/tensor.h"

namespace kiln::engine::cpu {

/// Memory for results. The system must clear fresh pages, which can take longer than filling them, so a large result's
/// memory is kept for a later call once the caller lets go of it. Results may outlive the pool.
class ResultPool {
 public:
  ResultPool();
  Tensor take(DType dtype, const Sizes& shape);

 private:
  struct Idle;
  std::shared_ptr<Idle> idle_;
};

}  // namespace kiln::engine::cpu
