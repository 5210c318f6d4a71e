#pragma once

#include "engine/plan/constants.h"
#include "engine/plan/plan.h"

namespace kiln::engine {

/// What a back end has kernels for. It must take copies, float32 layers, joined steps and reference steps.
class Support {
 public:
  Support() = default;
  virtual ~Support() = default;
  Support(const Support&) = delete;
  Support& operator=(const Support&) = delete;

  /// Whether a composite is planned whole, and not expanded first.
  virtual bool keeps_whole(const Node& node) const = 0;
  /// Whether a loop's formula in `dtype` may have this operator.
  virtual bool has_instruction(Op op, DType dtype) const = 0;
  /// Whether it can bind this work, for operands of this dtype.
  virtual bool has_kernel(const Work& work, DType dtype) const = 0;
};

/// The graph must have been through `prepare`. Its constants join the pool.
Plan make_plan(const Graph& graph, const StateSlots& state, const Support& support, ConstantPool& constants);

}  // namespace kiln::engine
