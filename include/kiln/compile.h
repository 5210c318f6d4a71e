#pragma once

#include <functional>

#include "kiln/precision.h"
#include "kiln/trainer.h"

namespace kiln {

/// A weight in the caller's memory, which is copied during the compile. Strides count elements.
struct BorrowedWeight {
  DType dtype;
  Sizes shape;
  Sizes strides;
  const void* data;
};

/// One method as `torch.export` serialises it.
struct ExportedMethod {
  std::string name = "forward";
  std::string json;
  std::map<std::string, BorrowedWeight> weights;
  /// The user's names for PyTorch's symbols, such as "s77".
  std::map<std::string, std::string> symbol_names;
  /// The parameters that may be passed by position, in order.
  std::vector<std::string> positional_parameters;
};

struct CompileOptions {
  RunOptions run;
  std::map<std::string, std::string> metadata;
  /// For dropout and the other random operators. With a negative one, each program draws its own when first called.
  int64_t seed = -1;
  /// Is told of each stage as it ends; `describe` prints the graphs as they are then.
  std::function<void(const std::string& stage, const std::function<std::string()>& describe)> on_stage;
};

Program compile(const std::vector<ExportedMethod>& methods, const CompileOptions& options = {});

/// Compiles a .pt2 file or loads a .kiln file, going by its contents; a checkpoint gives its `to_program()`.
/// Nothing in the file is unpickled.
Program compile_file(const std::string& path, const CompileOptions& options = {});

/// Weights whose names start with this belong to the loss, and stay out of `Trainer::state_dict`.
constexpr std::string_view kLossPrefix = "kiln_loss.";

/// What to put after a model that was captured without its loss.
enum class AddedLoss : uint8_t {
  None,
  /// The step takes class labels last, and gives the loss and the scores.
  CrossEntropy,
  /// The same where the first result is [batch, classes], but giving the best class; otherwise none.
  ClassifyIfScores,
};

struct TrainingOptions {
  Optimizer optimizer;
  /// Lets a lone "step" that draws no random numbers and writes no state also serve for evaluation.
  bool same_in_both_modes = false;
  /// For a file, or such a lone method.
  AddedLoss loss = AddedLoss::None;
  /// For an optimiser that has already run.
  OptimizerState optimizer_state;
  /// With bf16, products round their operands where the CPU multiplies bfloat16. The parameters stay float32.
  Precision precision = Precision::Float32;
  /// The most that `Trainer::memory_needed` may be for inputs of `example_shapes`, which only dynamic sizes need. The
  /// backward pass recomputes what it must for that.
  std::optional<int64_t> memory_limit;
  std::vector<Sizes> example_shapes;
};

/// The methods are forward passes: "step", whose first result is the loss, and optionally "evaluate" and "predict".
Trainer compile_training(const std::vector<ExportedMethod>& methods, const TrainingOptions& training,
                         const CompileOptions& options = {});

/// From a .pt2 file whose first result is the loss, in the mode that it was exported in; or from a checkpoint's
/// model, with this optimiser in place of its own.
Trainer compile_training_file(const std::string& path, const TrainingOptions& training,
                              const CompileOptions& options = {});

/// The ATen operators that can be imported, besides their in-place and `_copy` forms.
std::vector<std::string> supported_operators();

/// Is given, as JSON, a call of an operator that the importer lacks. Returns a graph of simpler ones, or else nothing.
using Decomposer = std::function<std::optional<std::string>(const std::string& call)>;

/// For the whole process, as PyTorch's own decompositions are. The Python package sets one that asks PyTorch.
void set_decomposer(Decomposer decomposer);

}  // namespace kiln
