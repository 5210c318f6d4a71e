#pragma once

#include <functional>
#include <variant>

#include "kiln/optimizer.h"
#include "kiln/program.h"

namespace kiln {

/// Lets several processes train one model. It is called before each update with this process's gradient sums, and
/// must replace each, in place, by its mean over the processes.
using GradientExchange = std::function<void(const std::vector<Tensor>& gradients)>;

/// What several processes may do together during a step. Each is called on the step's thread, unless it is empty.
struct Collectives {
  /// Gets each of the sums that the exchange is about to get, in that order, as soon as the backward pass has made it.
  /// The exchange can then start early, on a copy.
  std::function<void(size_t index, const Tensor& gradient)> gradient_ready;
  /// Replaces a tensor, in place, by its sum over the processes. SyncBatchNorm's statistics need it.
  std::function<void(const Tensor& values)> sum;
};

namespace detail {
struct TrainerParts;
}

/// A model, its loss and an optimiser, over one state. Copies of a Trainer share everything, and calls take turns.
/// A call that throws leaves the state as it was.
class Trainer {
 public:
  explicit Trainer(std::shared_ptr<detail::TrainerParts> parts) : parts_(std::move(parts)) {}

  static Trainer load(const std::string& path, const RunOptions& options = {});
  /// Writes a checkpoint, atomically. Loading it resumes bit for bit on the same CPU with the same thread count.
  void save(const std::string& path) const;
  /// What `save` would write.
  std::string to_bytes() const;

  /// Forward, backward and update. The first result is the loss.
  std::vector<Tensor> step(std::span<const Tensor> inputs) const;
  /// Makes a step and times each part of it.
  std::vector<ProfileStep> profile(std::span<const Tensor> inputs) const;
  /// The bytes that a step on inputs of these sizes plans for: the weights, the optimiser's state and its own values.
  int64_t memory_needed(std::span<const Tensor> inputs) const;
  /// Changes nothing, so the next step draws the same dropout masks.
  std::map<std::string, Tensor> gradients(std::span<const Tensor> inputs) const;
  /// In evaluation mode with the present weights: the step's results, or the model's own.
  std::vector<Tensor> evaluate(std::span<const Tensor> inputs) const;
  std::vector<Tensor> predict(std::span<const Tensor> inputs) const;

  /// Since the model was compiled, across saves. Empty if it comes from a checkpoint that kept no count.
  std::optional<int64_t> steps_taken() const;

  Optimizer optimizer() const;
  /// New numbers take effect at once. Turning a setting such as momentum on or off derives the step again.
  /// `requires_grad` freezes or unfreezes the parameters that it names, and `state` replaces all of the optimiser's.
  void set_optimizer(const Optimizer& optimizer, const std::map<std::string, bool>& requires_grad = {},
                     const std::optional<OptimizerState>& state = std::nullopt) const;
  /// Copies, for each parameter that has been updated.
  OptimizerState optimizer_state() const;
  /// Whether each parameter is trainable, by its name.
  std::map<std::string, bool> requires_grad() const;
  /// Call it once. `rank` is added to the seed, so that each process draws its own dropout masks.
  void set_exchange(GradientExchange exchange, int rank, Collectives collectives = {}) const;

  /// With `OptimizerKind::External`, steps only sum gradients. They are refused until the caller says by this that it
  /// will call `take_gradients` after each, and `set_weights` with its update.
  void attach_external_optimizer() const;
  /// Copies of each trained parameter and its unclipped mean gradient, by name. Empty unless an update is due.
  std::map<std::string, std::pair<Tensor, Tensor>> take_gradients() const;
  /// Replaces trained parameters. Unlike `load_state_dict`, it does not derive the step again.
  void set_weights(const std::map<std::string, Tensor>& weights) const;

  /// Copies of the parameters and buffers, with PyTorch's names and layouts. Frozen weights that are held narrow are
  /// never among them, and without `with_frozen` only what the trainer changes is.
  std::map<std::string, Tensor> state_dict(bool with_frozen = true) const;
  /// Replaces the named ones.
  void load_state_dict(const std::map<std::string, Tensor>& values) const;
  /// `predict` and the methods for `generate`, with the present weights and adapters merged, optimised for inference.
  Program to_program() const;

  /// Of "step", "evaluate" and "predict".
  std::vector<MethodSpec> methods() const;
  std::map<std::string, std::string> metadata() const;
  void set_metadata(const std::string& key, const std::string& value) const;
  int threads() const;
  RunOptions options() const;

 private:
  std::shared_ptr<detail::TrainerParts> parts_;
};

/// Whichever of the two a .kiln file holds.
std::variant<Program, Trainer> load(const std::string& path, const RunOptions& options = {});

}  // namespace kiln
