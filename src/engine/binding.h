#pragma once

#include "engine/arena.h"
#include "engine/plan.h"

namespace kiln::engine {

struct StepTime {
  const Step* step;
  std::string kernel;
  Sizes shape;
  double flops;
  double seconds;
};

/// The second stage of planning: a plan at one set of sizes, with kernels chosen and every buffer placed.
class Binding {
 public:
  /// The plan, and the packings that it adds to, must outlive it.
  Binding(const Plan& plan, SymbolValues symbols, const Settings& settings, Packings& packings);

  /// Adds each step's time to `times`, unless that is null.
  std::vector<Tensor> run(std::span<const Tensor> inputs, std::span<const Tensor> state, ArenaPool& arenas,
                          std::vector<StepTime>* times) const;

 private:
  struct Address {
    Storage storage;
    int index;
    int64_t offset;
    std::byte* constant;
  };

  struct BoundStep {
    const Step* step;
    Launch launch;
    size_t first_address;
    Sizes shape;
    const kernels::Prefetch* upcoming = nullptr;
    /// Whether an interrupt is looked for after it.
    bool may_be_last = false;
  };

  std::vector<BoundStep> steps_;
  std::vector<Address> addresses_;
  std::vector<std::pair<DType, Sizes>> outputs_;
  int64_t scratch_offset_ = 0;
  int64_t table_offset_ = 0;
};

}  // namespace kiln::engine
