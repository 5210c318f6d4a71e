#pragma once

#include "kiln/compile.h"

namespace kiln {

struct Module;

/// A model's graphs and weights before they are fitted to any runtime: what the exporters take. It never changes,
/// and copies share it.
class Model {
 public:
  explicit Model(std::shared_ptr<const Module> module) : module_(std::move(module)) {}
  explicit Model(const Program& program);

  /// With an `owner` that keeps the weights' memory alive, they are read where they lie and not copied. They must then
  /// not change while this model, or anything made from it, is in use.
  static Model from_methods(const std::vector<ExportedMethod>& methods, const CompileOptions& options = {},
                            const std::shared_ptr<void>& owner = {});
  /// Any file that `compile_file` takes. A checkpoint gives its "step" if `for_training`, else its "predict";
  /// either is then called "forward".
  static Model from_file(const std::string& path, bool for_training, const CompileOptions& options = {});

  /// With class labels as a last input, and their cross-entropy as the first result.
  Model with_loss(AddedLoss loss) const;
  /// With the weights that nothing writes made constant, and optimised.
  Model for_inference(const CompileOptions& options = {}) const;
  /// Each method's first result must be a loss. The method then also returns each trainable parameter's gradient,
  /// under the parameter's name. Those parameters stay state, for the runtime to update.
  Model with_gradients(const CompileOptions& options = {}) const;
  /// The one method's first result must be a loss. The method then also updates the parameters. They, the optimiser's
  /// tensors and "kiln:learning_rate", which has an element for each group, are state.
  Model with_optimizer(const TrainingOptions& training, const CompileOptions& options = {}) const;

  /// The same graphs on Kiln's own engine.
  Program to_program(const RunOptions& options = {}) const;

  std::vector<MethodSpec> methods() const;
  /// The initial values of what is not constant.
  std::map<std::string, Tensor> state() const;
  std::string graph_text() const;
  const Module& module() const { return *module_; }

 private:
  std::shared_ptr<const Module> module_;
};

}  // namespace kiln
