#pragma once

#include <map>

#include "ir/builder.h"
#include "ir/module.h"
#include "kiln/optimizer.h"

namespace kiln {

/// The state that holds one of an optimiser's tensors for a parameter. `role` is PyTorch's key, such as "exp_avg".
std::string optimizer_state_name(std::string_view role, const std::string& parameter);
/// The role and the parameter in such a name.
std::pair<std::string, std::string> role_and_parameter(const std::string& name);
/// The state that counts the updates since the step was derived. A parameter's own count is this plus its state with
/// the role "step", which the graph holds as a constant so that parameters of one age share their factors.
inline const std::string kUpdateCount = "kiln:updates";
/// Adds the count to that of each parameter whose moments are in `written`, and removes it.
void settle_step_counts(State& state, const State& written);
/// How many updates a parameter had had when the step was derived.
int64_t steps_of(const State& state, const std::string& parameter);
bool is_optimizer_state(const std::string& name);

/// The numbers that an update reads from its input: one float64 row for each group.
Tensor optimizer_settings(const Optimizer& optimizer);

/// Whether two optimisers differ in those numbers alone, and so have the same graph.
bool have_same_graph(const Optimizer& a, const Optimizer& b);

/// Reads and writes a module's state from one graph, each piece through a single node.
class StateAccess {
 public:
  StateAccess(Graph& graph, State& state);

  Graph& graph() const { return graph_; }
  const State& values() const { return state_; }
  /// State that does not exist yet starts as zeros.
  Value read(const std::string& name, const Type& type);
  Value read(const std::string& name);
  void write(const std::string& name, Value value) const { graph_.state_writes[name] = value.id(); }

 private:
  Graph& graph_;
  State& state_;
  std::map<std::string, Value> reads_;
};

/// An optimiser's step as graph. It adds the graph's last input, for `optimizer_settings`.
class Updater {
 public:
  Updater(StateAccess& state, const Optimizer& optimizer);

  /// What the norm of the whole gradient says to multiply each part of it by.
  Value clipping_factor(const std::vector<Value>& gradients) const;
  void update(const std::string& parameter, size_t group, Value gradient);

 private:
  /// A group's factors for this step, worked out in float64 as PyTorch does.
  struct Factors {
    Value step_size, decay, kept_weight, momentum, gradient_share, beta2, square_share, correction, epsilon;
  };

  Factors factors_of(size_t group, int64_t steps) const;
  Value descend(const std::string& name, Value weight, Value gradient, const ParameterGroup& group,
                const Factors& factors);
  Value adapt(const std::string& name, Value weight, Value gradient, const ParameterGroup& group,
              const Factors& factors);

  StateAccess& state_;
  const Optimizer& optimizer_;
  Value settings_;
  Value updates_;
  /// By group, and by `steps_of` the parameter.
  std::map<std::pair<size_t, int64_t>, Factors> factors_;
};

}  // namespace kiln
