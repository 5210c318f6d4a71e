#pragma once

#include <mutex>

#include "engine/routine.h"
#include "ir/module.h"

namespace kiln::engine {

/// The current value of each piece of state, in the engine's own layouts.
using StateValues = std::vector<Tensor>;

/// Runs a module's methods. It holds no state itself, and any number of threads may use it at once.
class Engine {
 public:
  /// Keeps the module's methods and metadata. Of its state it keeps the descriptions, not the values.
  Engine(Module module, const Settings& settings);

  const Module& module() const { return module_; }
  const Settings& settings() const { return workplace_.settings; }
  /// Throws InputError, listing the methods that exist.
  size_t method_index(std::string_view name) const;

  /// A copy of the values in the engine's layouts, and the way back.
  StateValues adopt(State state) const;
  Tensor adopt(const std::string& name, const Tensor& value) const;
  /// Copies `state`, which an earlier `adopt` took, over the values.
  void restore(const State& state, const StateValues& values) const;
  Tensor release(const std::string& name, const StateValues& values) const;
  State release(const StateValues& values) const;
  const StateSlot& slot(const std::string& name) const { return slots_.at(name); }

  /// Calls that share `state` must take turns.
  std::vector<Tensor> run(size_t method, std::span<const Tensor> inputs, const StateValues& state,
                          std::vector<StepTime>* times = nullptr) const;

  /// The method's steps, one a line.
  std::string describe_plan(size_t method) const;

 private:
  // Made on first use.
  struct Prepared {
    std::mutex mutex;
    std::optional<Routine> routine;
  };

  const Routine& routine_of(size_t method) const;

  Module module_;
  StateSlots slots_;
  mutable Workplace workplace_;
  mutable std::vector<Prepared> prepared_;
};

}  // namespace kiln::engine
