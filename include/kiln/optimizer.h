#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "kiln/tensor.h"

namespace kiln {

/// An external one is the caller's own: see `Trainer::attach_external_optimizer`.
enum class OptimizerKind : uint8_t { Sgd, Adam, External };

/// Parameters that share settings. The settings mean what they do in `torch.optim`.
struct ParameterGroup {
  /// By their names in PyTorch. A lone group that names none takes every trainable parameter.
  std::vector<std::string> parameters;
  double learning_rate = 1e-3;
  double weight_decay = 0;
  bool maximize = false;

  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;

  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  bool amsgrad = false;
  /// Makes Adam into AdamW.
  bool decoupled_weight_decay = false;
};

struct Optimizer {
  OptimizerKind kind = OptimizerKind::Sgd;
  std::vector<ParameterGroup> groups{ParameterGroup()};
  /// Above zero, the whole gradient is scaled down to at most this norm before each update.
  double max_gradient_norm = 0;
  /// An update happens once in this many steps, with the mean of their gradients.
  int64_t accumulation_steps = 1;
};

/// An optimiser's tensors, by parameter and PyTorch's key, such as "exp_avg". The key "step" is an int64 count.
using OptimizerState = std::map<std::pair<std::string, std::string>, Tensor>;

}  // namespace kiln
