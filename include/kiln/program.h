#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kiln/error.h"
#include "kiln/tensor.h"

namespace kiln {

struct RunOptions {
  /// Zero means KILN_THREADS, or else the cores that the affinity mask and the cgroup allow.
  int threads = 0;
  /// Winograd convolution is faster, but rounds a little more than direct convolution.
  bool winograd = true;
  /// Keeps no Winograd transform beside the weights, and makes them on every call instead.
  bool low_memory = false;
};

/// A size that may vary between calls: one of a method's named sizes, or an expression over them.
struct DynamicSize {
  std::string name;
  int64_t min = 0;
  std::optional<int64_t> max;
};

struct TensorSpec {
  std::string name;
  DType dtype;
  /// A fixed size has no name, and equal bounds.
  std::vector<DynamicSize> shape;
};

struct MethodSpec {
  std::string name;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  std::vector<DynamicSize> sizes;
  /// The inputs that a call changes in place.
  std::vector<int> changed_inputs;
  /// How often each operator occurs in its graph.
  std::map<std::string, int> operators;
  /// JSON: how Python's arguments and results nest around these tensors.
  std::string structure;
  /// This many of the last outputs are gradients: see `Model::with_gradients`.
  int gradient_count = 0;
};

struct ProfileStep {
  std::string module;
  std::string operators;
  /// "reference" marks a step that ran on plain loops for want of a tuned kernel.
  std::string kernel;
  Sizes shape;
  /// As the operator is defined, so Winograd can appear to beat the hardware's peak.
  double flops;
  double seconds;
};

namespace detail {
struct ProgramParts;
}

/// A compiled model. Copies of a Program share everything. Any number of threads may call one; if it has state,
/// their calls take turns.
class Program {
 public:
  explicit Program(std::shared_ptr<detail::ProgramParts> parts) : parts_(std::move(parts)) {}

  static Program load(const std::string& path, const RunOptions& options = {});
  /// Writes a .kiln file, with the state as it is now. The file is replaced atomically.
  void save(const std::string& path) const;
  /// What `save` would write.
  std::string to_bytes() const;

  /// The inputs are read where they lie. The results are the caller's own.
  std::vector<Tensor> run(std::string_view method, std::span<const Tensor> inputs) const;
  std::vector<Tensor> run(std::span<const Tensor> inputs) const { return run("forward", inputs); }
  /// Makes one call and times each step of it.
  std::vector<ProfileStep> profile(std::string_view method, std::span<const Tensor> inputs) const;
  /// The same call on the slow reference interpreter, to check the engine against.
  std::vector<Tensor> run_reference(std::string_view method, std::span<const Tensor> inputs) const;

  /// Copies of what the methods write and keep between calls, by its names in PyTorch.
  std::map<std::string, Tensor> state_dict() const;
  /// Back to the state that it was compiled or loaded with.
  void reset_state() const;
  /// A program with its own copy of the present state, over the same weights.
  Program clone() const;
  /// Starts the random operators again from this seed, which is from 0 up. Copies and files then go on as it does.
  void manual_seed(int64_t seed) const;
  /// Has a program that was given no seed go on from the one in its state, and draw none of its own.
  void keep_seed() const;

  std::vector<MethodSpec> methods() const;
  /// The shapes that a method takes at these values of its `sizes`, or nothing if it would refuse them.
  std::optional<std::vector<Sizes>> input_shapes(std::string_view method, const Sizes& sizes) const;
  const std::map<std::string, std::string>& metadata() const;
  int64_t weight_bytes() const;
  int threads() const;
  /// As they were given, so the threads may be zero.
  RunOptions options() const;
  std::string instruction_set() const;
  std::string graph_text() const;
  std::string plan_text() const;

 private:
  friend struct detail::ProgramParts;
  std::shared_ptr<detail::ProgramParts> parts_;
};

/// Where programs that were given no seed draw theirs, for the whole process. By default, the system's entropy.
void set_seed_source(uint64_t (*source)());

/// The instruction sets that this CPU can run, from "generic" up.
std::vector<std::string> instruction_sets();

/// What `RunOptions::threads` stands for when it is zero.
int default_thread_count();

}  // namespace kiln
