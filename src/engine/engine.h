#pragma once

#include <mutex>

#include "engine/executable.h"
#include "ir/module.h"

namespace kiln::engine {

/// The current value of each piece of state, in the engine's own layouts.
using StateValues = std::vector<Tensor>;

/// The state with one element for each value that is all one number, as an empty cache is. `adopt` takes that form too.
State compacted(State state);

/// Runs a module's methods. It holds no state itself, and any number of threads may use it at once.
class Engine {
 public:
  Engine(Module module, std::unique_ptr<Backend> backend);

  /// The methods and metadata. Larger constants have their types alone, and state has no values.
  const Module& outline() const { return outline_; }
  /// The same with the constants' elements, which are recovered from the back end's forms.
  Module module() const;
  /// The size of the constants, as a file would hold them.
  int64_t constant_bytes() const { return constant_bytes_; }
  const Backend& backend() const { return *backend_; }
  /// Throws InputError, listing the methods that exist.
  size_t method_index(std::string_view name) const;

  /// A copy of the values in the engine's layouts, and the way back.
  StateValues adopt(State state) const;
  Tensor adopt(const std::string& name, const Tensor& value) const;
  StateValues copy_of(const StateValues& values) const;
  Tensor release(const std::string& name, const StateValues& values) const;
  State release(const StateValues& values) const;
  const StateSlot& slot(const std::string& name) const { return slots_.at(name); }

  /// Calls that share `state` must take turns.
  std::vector<Tensor> run(size_t method, std::span<const Tensor> inputs, const StateValues& state,
                          std::vector<StepTime>* times = nullptr) const;

  /// For the constants, the state and one call, the kernels' scratch apart. A size from the data counts at its most.
  int64_t bytes_needed(size_t method, Sizes symbols) const;

  /// The method's steps, one a line.
  std::string describe_plan(size_t method) const;

 private:
  Tensor spread(const StateSlot& slot, const Tensor& uniform) const;
  const Executable& executable_of(size_t method) const;

  Module outline_;
  StateSlots slots_;
  std::unique_ptr<Backend> backend_;
  int64_t constant_bytes_;
  std::vector<ConstantPool::Taken> taken_;
  mutable std::mutex mutex_;
  /// Made on first use.
  mutable std::vector<std::unique_ptr<const Executable>> executables_;
};

}  // namespace kiln::engine
