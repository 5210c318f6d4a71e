#pragma once

#include "core/number_format.h"
#include "core/thread_pool.h"
#include "engine/engine.h"

// The weights that a trainer never changes.
namespace kiln::detail {

/// Holds the frozen weights of products, convolutions and embeddings in `format`. They become constants behind
/// `dequantize`, and the state keeps only their names. Returns how many layers changed.
int64_t narrow_frozen_weights(Module& module, Format format, const ThreadPool& pool);

inline bool is_held_narrow(const StateEntry& entry) {
  return entry.is_parameter && entry.value.dtype() == DType::UInt8 && entry.value.size() == 0;
}

/// The large tensors of a checkpoint that its engine has as constants. Only the engine keeps them, so that each goes
/// once it is packed.
class LentWeights {
 public:
  /// Leaves those tensors of `own` with their types alone. The engine must be made from `borrower`.
  LentWeights(Module& own, const Module& borrower);
  LentWeights() = default;

  /// `own` must have the same state and graphs as it had then.
  void restore(Module& own, const engine::Engine& engine) const;

 private:
  /// For each tensor in turn, a method of the engine and a node of it.
  std::vector<std::optional<std::pair<size_t, NodeId>>> places_;
};

}  // namespace kiln::detail
