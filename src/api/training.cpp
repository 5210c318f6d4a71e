#include "autodiff/training.h"

#include <algorithm>

#include "api/program_parts.h"
#include "api/trainer_parts.h"
#include "autodiff/backward.h"

namespace kiln::detail {
namespace {

Module with_backward_pass(const Checkpoint& checkpoint, bool accumulates) {
  Module module = checkpoint.module;
  const auto step = std::ranges::find(module.methods, "step", &Method::name);
  require<InputError>(step != module.methods.end(), "There is no method 'step' to train.");
  Method forward = std::move(*step);
  module.methods.erase(step);
  forward.graph = narrow_to_slices(expand_composites(forward.graph, has_gradient_rule));
  if (accumulates) {
    module.methods.push_back(accumulation_step(forward, checkpoint.optimizer, module.state));
    module.methods.push_back(accumulated_update(checkpoint.optimizer, module.state));
  } else {
    module.methods.push_back(training_step(forward, checkpoint.optimizer, module.state));
  }
  module.methods.push_back(gradient_method(forward, module.state));
  return module;
}

}  // namespace

Training start_training(Checkpoint checkpoint, bool exchanges_gradients, const RunOptions& options,
                        const StageObserver& observer) {
  validate(checkpoint.optimizer);
  const bool accumulates = exchanges_gradients || checkpoint.optimizer.accumulation_steps > 1;
  Module module = with_backward_pass(checkpoint, accumulates);
  if (observer) observer("differentiate", module);
  module = freeze(std::move(module));
  optimize(module, observer);
  for (const auto& [name, entry] : module.state) checkpoint.module.state.erase(name);
  State changing = module.state;
  auto engine = make_engine(std::move(module), options);
  engine::StateValues state = engine->adopt(std::move(changing));
  return {std::move(checkpoint), accumulates, std::move(engine), std::move(state)};
}

Checkpoint Training::snapshot(bool with_optimizer_state) const {
  Checkpoint copy = checkpoint;
  for (auto [name, entry] : engine->outline().state) {
    if (!with_optimizer_state && is_optimizer_state(name)) continue;
    entry.value = engine->release(name, state);
    copy.module.state[name] = entry;
  }
  settle_step_counts(copy.module.state, engine->outline().state);
  return copy;
}

Trainer make_trainer(Checkpoint checkpoint, const RunOptions& options, const StageObserver& observer, bool is_new) {
  auto parts = std::make_shared<TrainerParts>();
  parts->options = options;
  if (is_new) parts->seed.arm(checkpoint.module.state);
  parts->training = start_training(std::move(checkpoint), false, options, observer);
  return Trainer(parts);
}

}  // namespace kiln::detail
