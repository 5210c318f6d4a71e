#include "api/memory_limit.h"

#include <algorithm>

#include "api/program_parts.h"
#include "api/trainer_parts.h"
#include "autodiff/recompute.h"
#include "ir/rewrite.h"
#include "ir/verifier.h"

namespace kiln::detail {
namespace {

Sizes example_symbols(const Method& step, const std::vector<Sizes>& shapes) {
  const std::vector<NodeId>& ids = step.graph.inputs();
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < ids.size(); ++i) {
    const Type& type = step.graph[ids[i]].type;
    require<InputError>(shapes.size() == ids.size() || is_static(type.shape),
                        "memory_limit holds for the example's sizes, so it needs an example of each of: {}.",
                        join(step.input_names, ", "));
    inputs.push_back(Tensor::empty(type.dtype, is_static(type.shape) ? evaluate(type.shape, {}) : shapes[i]));
  }
  return bind_symbols(step, inputs);
}

}  // namespace

void limit_memory(Checkpoint& checkpoint, const TrainingOptions& training, const RunOptions& options) {
  const int64_t limit = training.memory_limit.value();
  const auto step = std::ranges::find(checkpoint.module.methods, "step", &Method::name);
  require<InputError>(step != checkpoint.module.methods.end(), "There is no method 'step' to train.");
  Sizes symbols = example_symbols(*step, training.example_shapes);
  for (size_t i = 0; i < symbols.size(); ++i) {
    if (step->graph.symbols[i].from_data) symbols[i] = 1;
  }
  const auto bytes_needed = [&] {
    Module module = with_backward_pass(checkpoint, accumulates_alone(checkpoint.optimizer));
    std::erase_if(module.methods,
                  [](const Method& method) { return method.name != "step" && method.name != "update"; });
    module = freeze(std::move(module));
    optimize(module);
    const auto engine = make_engine(std::move(module), options);
    return engine->bytes_needed(engine->method_index("step"), symbols);
  };
  if (bytes_needed() <= limit) return;

  const Graph forward = remove_dead_nodes(step->graph);
  const std::vector<NodeId> cuts = choose_cuts(forward, symbols);
  const auto bytes_with = [&](size_t whole) {
    step->graph = with_segments(forward, cuts, whole);
    return bytes_needed();
  };
  if (bytes_with(0) <= limit) return;
  // The last segment is the first that the backward pass needs, so computing it again would gain nothing.
  size_t enough = cuts.size() - 1;
  const int64_t least = bytes_with(enough);
  require<InputError>(
      least <= limit,
      "memory_limit is {} bytes, but with all the recomputation that helps, a step on the example needs "
      "{} with its weights and the optimiser's state. Raise it, or use a smaller batch with "
      "accumulation_steps.",
      limit, least);
  for (size_t too_few = 0; enough - too_few > 1;) {
    const size_t middle = (too_few + enough) / 2;
    (bytes_with(middle) <= limit ? enough : too_few) = middle;
  }
  step->graph = with_segments(forward, cuts, enough);
}

}  // namespace kiln::detail
