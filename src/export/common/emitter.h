#pragma once

#include "export/common/lowering.h"
#include "export/common/names.h"
#include "export/common/patterns.h"

namespace kiln::exporting {

/// A value in the file being written.
using Slot = int;

/// What a method gives, and what it changes.
struct MethodResults {
  std::vector<Slot> outputs;
  std::map<int, Slot> changed_inputs;
  std::map<std::string, Slot> state;
};

/// Walks lowered graphs for a target. A node is written when it is first asked for, so the node that reads it may
/// instead fuse it: see `absorbs`.
class Emitter {
 public:
  Emitter(const Emitter&) = delete;
  Emitter& operator=(const Emitter&) = delete;
  virtual ~Emitter() = default;

 protected:
  /// `rule` is the one that the graphs were lowered with.
  Emitter(RewriteRule rule, Refusals& refusals) : rule_(std::move(rule)), refusals_(refusals) {}

  /// Throws UnsupportedError for a node that the target cannot express. Constants, sizes and loops do not come here.
  virtual Slot emit(Value x) = 0;
  virtual Slot emit_constant(const Tensor& value) = 0;
  /// An input's size on this call, as an int64 scalar.
  virtual Slot emit_extent(Slot input, int axis) = 0;
  /// Every result of the loop that `x` is one of.
  virtual std::vector<Slot> emit_loop(Value x) = 0;
  /// For a target that keeps sizes apart from tensors: their arithmetic, and the ways between the two.
  virtual std::vector<Slot> emit_sizes(Graph graph, std::span<const Slot> inputs);
  virtual Slot size_as_tensor(Slot size) { return size; }
  virtual Slot tensor_as_size(Slot tensor) { return tensor; }

  /// Also refuses a call whose sizes are out of bounds, disagree, or break a guard.
  MethodResults emit_method(const Method& method, std::span<const Slot> inputs);
  std::vector<Slot> emit_subgraph(Graph graph, std::span<const Slot> inputs);

  Slot slot(Value x);
  std::vector<Slot> operand_slots(Value x);
  Slot size(const Dim& size);
  /// Whether `x` is an `op` that only the node being written reads, and which need not be written on its own.
  bool absorbs(Value x, Op op) const;
  /// The operand of a sum that `x` divides by its number of terms.
  std::optional<Value> absorbed_mean(Value x) const;
  /// The node being written, if there is one.
  const Node* node() const { return node_; }
  /// Each symbol's value, for a target whose subgraphs cannot see out.
  std::map<int, Slot>& symbols() { return symbols_; }

 private:
  struct Scope {
    Graph graph;
    std::vector<int> uses;
    std::map<NodeId, Slot> slots;
    std::map<std::string, Slot> sizes;
    std::vector<std::pair<NodeId, std::vector<Slot>>> loops;
  };

  void emit_shared_nodes(std::span<const Slot> inputs);
  void bind_symbols(const Method& method, std::span<const Slot> inputs);
  Slot emit_any(Value x);
  Slot loop_result(Value x);

  RewriteRule rule_;
  Refusals& refusals_;
  std::deque<Scope> scopes_;
  std::map<int, Slot> symbols_;
  const Node* node_ = nullptr;
};

}  // namespace kiln::exporting
