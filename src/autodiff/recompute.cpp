#include "autodiff/recompute.h"

#include <algorithm>
#include <set>

#include "ir/control.h"
#include "ir/recomputation.h"

namespace kiln {
namespace {

bool is_marker(const Node& node) {
  return node.op == Op::Detach || node.op == Op::Overwrite || node.op == Op::CustomGradient;
}
bool is_alias(const Node& node) { return is_marker(node) || info(node.op).kind == OpKind::View; }

bool is_cheap(Op op) {
  return info(op).kind == OpKind::Pointwise || op == Op::LayerNorm || op == Op::RmsNorm || op == Op::Normalize ||
         op == Op::Random;
}

// A marker's other operands have served their purpose once the gradients exist.
std::span<const NodeId> operands_read(const Node& node) {
  return std::span(node.operands).last(is_marker(node) ? 1 : node.operands.size());
}

class Recomputer {
 public:
  Recomputer(const Graph& graph, NodeId forward_size)
      : graph_(graph), end_(forward_size), facts_(graph.size()), made_(graph.size()), again_(graph.size()) {
    find_segments();
    find_readers();
    find_deferred();
    choose();
  }

  Graph run() {
    result_.symbols = graph_.symbols;
    result_.guards = graph_.guards;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (facts_[id].is_needed && !facts_[id].is_late) emit(id);
    }
    for (NodeId id = 0; id < end_; ++id) {
      if (facts_[id].is_needed && made_[id].id() < 0) emit(id);
    }
    for (NodeId id : graph_.outputs) result_.outputs.push_back(made_[id].id());
    for (const auto& [name, id] : graph_.state_writes) result_.state_writes[name] = made_[id].id();
    for (const auto& [index, id] : graph_.input_writes) result_.input_writes[index] = made_[id].id();
    return std::move(result_);
  }

 private:
  struct Facts {
    /// Its marker.
    NodeId segment = -1;
    Recomputation kind = Recomputation::Nothing;
    bool is_needed = false;
    /// Whether it comes from the batch, and not just from weights or from sums over the batch.
    bool is_activation = false;
    /// Whether it is stored, or read by a later segment.
    bool escapes = false;
    /// Whether the backward pass reads it, or a view of it.
    bool is_saved = false;
    bool is_late = false;
    bool is_recomputed = false;
  };

  void find_segments() {
    for (NodeId id = 0; id < end_; ++id) {
      const Node& node = graph_[id];
      Facts& facts = facts_[id];
      if (id > 0) facts = {facts_[id - 1].segment, facts_[id - 1].kind};
      if (const std::optional<Recomputation> kind = segment_started_by(node)) facts = {id, *kind};
      const auto is_activation = [&](NodeId operand) { return facts_[operand].is_activation; };
      facts.is_activation =
          !has_trait(node.op, Trait::Reduction | Trait::ArgReduction) &&
          (node.op == Op::Input || node.op == Op::Random || std::ranges::any_of(operands_read(node), is_activation));
    }
  }

  void find_readers() {
    for (NodeId id : graph_.roots()) facts_[id].is_needed = facts_[id].escapes = true;
    for (NodeId id = graph_.size(); id-- > 0;) {
      const Node& node = graph_[id];
      Facts& facts = facts_[id];
      facts.is_needed |= node.op == Op::Input || (must_run(node) && !is_marker(node));
      for (NodeId operand : facts.is_needed ? operands_read(node) : std::span<const NodeId>()) {
        Facts& source = facts_[operand];
        source.is_needed = true;
        source.is_saved |= id >= end_ || (is_alias(node) && facts.is_saved);
        source.escapes |= id < end_ && (source.segment != facts.segment || (is_alias(node) && facts.escapes));
      }
    }
  }

  void find_deferred() {
    bool is_possible = true;
    for (NodeId id = 0; id < end_; ++id) {
      Facts& facts = facts_[id];
      const bool is_deferred = facts.kind == Recomputation::Deferred;
      facts.is_late = is_deferred && facts.is_activation;
      for (NodeId operand : operands_read(graph_[id])) {
        facts.is_late |= facts_[operand].is_late;
        is_possible &= !(is_deferred && facts_[operand].is_late && facts_[operand].segment != facts.segment);
      }
      const bool is_wanted_early = (facts.is_saved && !is_deferred) || is_control(graph_[id].op);
      is_possible &= !(facts.is_late && is_wanted_early);
    }
    for (Facts& facts : facts_) facts.is_late &= is_possible;
  }

  void choose() {
    const auto is_at_hand = [&](NodeId id) {
      while (is_alias(graph_[id])) id = graph_[id].operands.back();
      const Facts& facts = facts_[id];
      return !facts.is_activation || facts.escapes || facts.is_saved || facts.is_recomputed ||
             graph_[id].op == Op::Input;
    };
    for (NodeId id = 0; id < end_; ++id) {
      const Node& node = graph_[id];
      Facts& facts = facts_[id];
      if (facts.kind == Recomputation::Nothing || !facts.is_activation || facts.escapes || facts.is_late ||
          node.op == Op::Input || is_control(node.op) || must_run(node)) {
        continue;
      }
      if (facts.kind != Recomputation::Cheap) {
        facts.is_recomputed = true;
      } else if (is_alias(node)) {
        facts.is_recomputed = facts_[node.operands.back()].is_recomputed;
      } else {
        facts.is_recomputed = is_cheap(node.op) && std::ranges::all_of(node.operands, is_at_hand);
      }
    }
  }

  Value add(NodeId id, const Attributes& attributes, bool is_in_backward_pass) {
    const Node& node = graph_[id];
    std::vector<Value> operands;
    for (NodeId operand : operands_read(node))
      operands.push_back(is_in_backward_pass && facts_[operand].is_recomputed ? again_[operand] : made_[operand]);
    result_.origin = node.origin;
    return is_marker(node) ? operands.back() : result_.add(node.op, operands, attributes);
  }

  void emit(NodeId id) {
    for (NodeId operand : id >= end_ ? operands_read(graph_[id]) : std::span<const NodeId>()) {
      if (facts_[operand].is_late && made_[operand].id() < 0) emit_segment(facts_[operand].segment);
      if (facts_[operand].is_recomputed) emit_again(operand);
    }
    made_[id] = add(id, graph_[id].attributes, id >= end_);
  }

  void emit_segment(NodeId marker) {
    for (NodeId id = marker; id < end_ && facts_[id].segment == marker; ++id) {
      if (facts_[id].is_needed && facts_[id].is_late) made_[id] = add(id, graph_[id].attributes, false);
    }
  }

  // The attribute stops the copies from being merged with their originals.
  void emit_again(NodeId wanted) {
    std::set<NodeId> missing;
    for (std::vector waiting{wanted}; !waiting.empty();) {
      const NodeId id = waiting.back();
      waiting.pop_back();
      if (!facts_[id].is_recomputed || again_[id].id() >= 0 || !missing.insert(id).second) continue;
      std::ranges::copy(operands_read(graph_[id]), std::back_inserter(waiting));
    }
    for (NodeId id : missing) again_[id] = add(id, graph_[id].attributes.with("recomputed", flag(true)), true);
  }

  const Graph& graph_;
  NodeId end_;
  std::vector<Facts> facts_;
  Graph result_;
  std::vector<Value> made_;
  std::vector<Value> again_;
};

}  // namespace

Graph recompute(const Graph& graph, NodeId forward_size) {
  const auto starts_segment = [](const Node& node) { return segment_started_by(node).has_value(); };
  return std::ranges::any_of(graph.nodes(), starts_segment) ? Recomputer(graph, forward_size).run() : graph;
}

}  // namespace kiln
