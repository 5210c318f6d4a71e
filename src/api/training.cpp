#include "autodiff/training.h"

#include <algorithm>

#include "api/program_parts.h"
#include "api/trainer_parts.h"
#include "autodiff/backward.h"
#include "autodiff/recompute.h"
#include "passes/adapters.h"

namespace kiln::detail {

Module with_backward_pass(const Checkpoint& checkpoint, bool accumulates) {
  Module module = checkpoint.module;
  std::erase_if(module.methods, [](const Method& method) { return !is_trainers_own(method); });
  const auto step = std::ranges::find(module.methods, "step", &Method::name);
  require<InputError>(step != module.methods.end(), "There is no method 'step' to train.");
  Method forward = std::move(*step);
  module.methods.erase(step);
  // Narrow weights stay whole, since no gradient goes back to them.
  const auto stays = [](const Node& node) { return has_gradient_rule(node) || node.op == Op::Dequantize; };
  forward.graph = narrow_to_slices(scale_inside_adapters(expand_composites(forward.graph, stays)));
  forward.graph = chunk_losses(forward.graph);
  if (accumulates) {
    module.methods.push_back(accumulation_step(forward, checkpoint.optimizer, module.state));
    module.methods.push_back(accumulated_update(checkpoint.optimizer, module.state));
  } else {
    module.methods.push_back(training_step(forward, checkpoint.optimizer, module.state));
  }
  module.methods.push_back(gradient_method(forward, module.state));
  for (Method& method : module.methods) {
    if (method.name == "evaluate") method.graph = chunk_losses(method.graph);
    if (method.name == "step" || method.name == "gradients")
      method.graph = recompute(method.graph, forward.graph.size());
  }
  return module;
}

bool accumulates_alone(const Optimizer& optimizer) {
  return optimizer.accumulation_steps > 1 || optimizer.kind == OptimizerKind::External;
}

Training start_training(Checkpoint checkpoint, bool exchanges_gradients, const RunOptions& options,
                        const StageObserver& observer) {
  validate(checkpoint.optimizer);
  const bool accumulates = exchanges_gradients || accumulates_alone(checkpoint.optimizer);
  Module module = with_backward_pass(checkpoint, accumulates);
  if (observer) observer("differentiate", module);
  module = freeze(std::move(module));
  optimize(module, observer);
  for (const auto& [name, entry] : module.state) checkpoint.module.state.erase(name);
  LentWeights lent(checkpoint.module, module);
  State changing = module.state;
  auto engine = make_engine(std::move(module), options);
  engine::StateValues state = engine->adopt(std::move(changing));
  return {std::move(checkpoint), accumulates, std::move(engine), std::move(state), std::move(lent)};
}

Checkpoint Training::snapshot(bool with_optimizer_state, bool with_lent) const {
  Checkpoint copy = checkpoint;
  if (with_lent) lent.restore(copy.module, *engine);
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
