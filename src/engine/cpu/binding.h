#pragma once

#include "engine/cpu/arena_pool.h"
#include "engine/cpu/packed_weights.h"
#include "engine/cpu/result_pool.h"

namespace kiln::engine::cpu {

class Binding : public BoundPlan {
 public:
  Binding(const Plan& plan, SymbolValues symbols, const Settings& settings, PackedWeightCache& weights,
          ArenaPool& arenas, ResultPool& results);

  std::vector<Tensor> run(std::span<const Tensor> inputs, std::span<const Tensor> state,
                          std::vector<StepTime>* times) const override;

 private:
  struct Address {
    Storage storage;
    int index;
    int64_t offset;
    std::byte* constant;
  };

  struct BoundStep {
    const Step* step;
    BoundKernel kernel;
    size_t first_address;
    Sizes shape;
    const kernels::Prefetch* upcoming = nullptr;
    /// Whether an interrupt is looked for after it.
    bool may_be_last = false;
    /// The state slots that no later step writes.
    std::vector<int> finished_state;
  };

  ArenaPool& arenas_;
  ResultPool& results_;
  std::vector<BoundStep> steps_;
  std::vector<Address> addresses_;
  std::vector<std::pair<DType, Sizes>> outputs_;
  int64_t scratch_offset_ = 0;
  int64_t table_offset_ = 0;
};

}  // namespace kiln::engine::cpu
