#pragma once

#include "ir/rewrite.h"

namespace kiln::engine {

/// For a rewrite that looks down from a node of the old graph, and must know what the nodes there have become.
class Matcher {
 public:
  explicit Matcher(const Graph& graph) : graph_(graph), uses_(graph.use_counts()), made_(graph.size()) {}

  /// To be called for every node.
  void note(const Rewriting& at) {
    for (size_t i = 0; i < at.operands.size(); ++i) made_[at.node.operands[i]] = at.operands[i];
  }
  /// What a node that has been an operand so far became.
  Value made(NodeId id) const { return made_[id]; }
  /// The node, if it is an `op` that only one other reads.
  const Node* inner(NodeId id, Op op) const { return graph_[id].op == op && uses_[id] == 1 ? &graph_[id] : nullptr; }

 protected:
  const Graph& graph_;
  std::vector<int> uses_;

 private:
  std::vector<Value> made_;
};

}  // namespace kiln::engine
