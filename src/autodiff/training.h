#pragma once

#include "autodiff/update.h"

// The methods of a trainer, each derived from a forward method whose first result is the loss. They add to `state`
// whatever the optimiser keeps.
namespace kiln {

/// Forward, backward and update. Its last input is `optimizer_settings`.
Method training_step(const Method& forward, const Optimizer& optimizer, State& state);

/// Forward and backward: the same results, and then each trainable parameter's gradient under its name.
Method joint_method(const Method& forward, State& state);

/// Returns those gradients alone, and changes no state.
Method gradient_method(const Method& forward, State& state);

/// Forward and backward, adding each gradient to the state with the role "gradient".
Method accumulation_step(const Method& forward, const Optimizer& optimizer, State& state);

/// Updates with those sums, times its first input, and clears them. Its second input is `optimizer_settings`.
Method accumulated_update(const Optimizer& optimizer, State& state);

}  // namespace kiln
