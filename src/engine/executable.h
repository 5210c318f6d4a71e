#pragma once

#include <list>
#include <mutex>

#include "engine/backend.h"
#include "engine/stages.h"

namespace kiln::engine {

/// What one call brings besides its inputs.
struct CallContext {
  std::span<const Tensor> state;
  /// Gets each step's time, unless it is null.
  std::vector<StepTime>* times;
};

/// A graph made ready to run: a plan for each straight piece, and an executable for each branch and loop body between
/// them.
class Executable {
 public:
  Executable(const Graph& graph, const StateSlots& state, Backend& backend);

  /// The sizes that come from the data have no values yet.
  std::vector<Tensor> run(Sizes symbols, std::span<const Tensor> inputs, const CallContext& call) const;
  /// Its largest arena, and all that its stages hand on.
  int64_t working_bytes(const Sizes& symbols) const;
  /// Its steps, one a line.
  std::string describe(const std::string& indent) const;

 private:
  struct Planned {
    Plan plan;
    /// Whether each symbol bears on the plan.
    std::vector<bool> reads_symbol;
    std::map<const Graph*, std::unique_ptr<const Executable>> executables;
    mutable std::mutex mutex;
    /// The most recently used first.
    mutable std::list<std::pair<Sizes, std::shared_ptr<const BoundPlan>>> bindings;
  };

  std::shared_ptr<const BoundPlan> binding_for(size_t stage, Sizes symbols) const;
  std::vector<Tensor> run_piece(size_t stage, const Sizes& symbols, const std::vector<Tensor>& slots,
                                const CallContext& call) const;
  void run_control(size_t stage, Sizes& symbols, std::vector<Tensor>& slots, const CallContext& call) const;

  Backend& backend_;
  Stages stages_;
  std::vector<Planned> planned_;
};

}  // namespace kiln::engine
