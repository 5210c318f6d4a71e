#pragma once

#include <mutex>

#include "api/checkpoint.h"
#include "api/frozen_weights.h"
#include "api/seeds.h"
#include "engine/engine.h"
#include "kiln/trainer.h"
#include "passes/passes.h"

namespace kiln::detail {

/// A checkpoint at work.
struct Training {
  /// Of its state it holds only the values that never change, and of those only the ones that are not `lent`.
  Checkpoint checkpoint;
  /// Whether a step only adds up gradients, and leaves the update to a method of its own.
  bool accumulates;
  std::unique_ptr<const engine::Engine> engine;
  engine::StateValues state;
  LentWeights lent;

  /// The checkpoint with the present values of its state, or of those parts that are the model's own. Without
  /// `with_lent`, which costs a copy of the frozen weights, those have their types alone.
  Checkpoint snapshot(bool with_optimizer_state, bool with_lent = true) const;
};

/// The methods that a trainer's engine runs, before they are optimised.
Module with_backward_pass(const Checkpoint& checkpoint, bool accumulates);
/// Whether steps only add up gradients even if they exchange none.
bool accumulates_alone(const Optimizer& optimizer);

/// Derives the backward pass and the update, and makes the engine.
Training start_training(Checkpoint checkpoint, bool exchanges_gradients, const RunOptions& options,
                        const StageObserver& observer = {});

struct TrainerParts {
  RunOptions options;
  std::mutex mutex;
  Training training;
  GradientExchange exchange;
  Collectives collectives;
  bool has_external_optimizer = false;
  /// Whether the sums wait for that optimiser.
  bool has_gradients = false;
  SeedDrawer seed;
};

/// Only a trainer that `is_new` may draw a seed. One that is loaded goes on with its own.
Trainer make_trainer(Checkpoint checkpoint, const RunOptions& options, const StageObserver& observer = {},
                     bool is_new = false);

}  // namespace kiln::detail
