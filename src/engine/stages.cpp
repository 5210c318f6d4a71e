#include "engine/stages.h"

#include <algorithm>

#include "engine/nodes.h"
#include "ir/control.h"

namespace kiln::engine {
namespace {

constexpr int kGiven = -1;

// Each stage that needs one of these makes its own, so that no weight or cache is copied to pass it on.
bool is_free(Op op) { return op != Op::Input && (info(op).kind == OpKind::Source || info(op).kind == OpKind::View); }

bool is_view_of_constant(const Graph& graph, NodeId id) { return graph[beneath_views(graph, id)].op == Op::Constant; }

Value copy_view_of_constant(const Graph& from, NodeId id, Graph& to) {
  std::vector<NodeId> views;
  for (; from[id].op != Op::Constant; id = from[id].operands[0]) views.push_back(id);
  Value value = to.add(Op::Constant, {}, from[id].attributes);
  for (size_t i = views.size(); i-- > 0;) value = to.add(from[views[i]].op, {value}, from[views[i]].attributes);
  return value;
}

class Splitter {
 public:
  explicit Splitter(const Graph& graph)
      : graph_(graph), home_(graph.size()), slot_(graph.size(), -1), is_passed_on_(graph.size()) {
    for (NodeId input : graph.inputs()) slot_of(input);
    find_homes();
  }

  // From the last stage back, since what a stage gives is what the later ones take.
  Stages run() {
    stages_.list.resize(groups_.size() + 1);
    for (int number = last(); number >= 0; --number) {
      Stage& stage = stages_.list[number];
      const std::vector<NodeId> outputs = number == last() ? graph_.outputs : describe_control(number, stage);
      extract(number, outputs, stage);
    }
    return std::move(stages_);
  }

 private:
  int last() const { return static_cast<int>(groups_.size()); }

  int slot_of(NodeId id) {
    if (slot_[id] < 0) slot_[id] = stages_.slots++;
    return slot_[id];
  }

  int take(NodeId id, Stage& stage) {
    if (!is_passed_on_[id]) stage.spent.push_back(slot_of(id));
    is_passed_on_[id] = true;
    return slot_of(id);
  }

  // A node runs as late as it can, which keeps fusions whole and leaves changes to state to the last stage.
  void find_homes() {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (is_control(node.op)) {
        if (groups_.empty() || !are_siblings(node, graph_[groups_.back()[0]])) groups_.emplace_back();
        groups_.back().push_back(id);
      }
      home_[id] = is_control(node.op) ? last() - 1 : (must_run(node) ? last() : graph_.size());
    }
    for (NodeId id = graph_.size(); id-- > 0;) {
      home_[id] = std::min(home_[id], last());
      for (NodeId operand : graph_[id].operands) home_[operand] = std::min(home_[operand], home_[id]);
      if (is_control(graph_[id].op) || graph_[id].op == Op::Input) home_[id] = kGiven;
    }
  }

  bool is_made_in(int number, NodeId id) const { return is_free(graph_[id].op) || home_[id] == number; }

  // Returns what the stage's own graph must give.
  std::vector<NodeId> describe_control(int number, Stage& stage) {
    for (NodeId id : groups_[number]) {
      stage.controls.push_back(graph_[id]);
      stage.results.push_back(slot_of(id));
    }
    const Node& node = stage.controls[0];
    const int64_t first_fixed = node.op == Op::While ? node.attributes.integer("carried") : 1;
    std::vector<NodeId> outputs;
    for (NodeId operand : node.operands) {
      const bool absorbed = std::ssize(stage.operands) >= first_fixed && is_view_of_constant(graph_, operand);
      stage.operands.push_back(absorbed ? -1 : take(operand, stage));
      if (!absorbed && is_free(graph_[operand].op)) outputs.push_back(operand);
    }
    for (const auto& [name, attribute] : node.attributes.entries()) {
      if (const auto* subgraph = std::get_if<Subgraph>(&attribute))
        stage.subgraphs.emplace_back(*subgraph, absorb_constants(**subgraph, stage));
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (is_passed_on_[id] && home_[id] == number && !is_free(graph_[id].op)) outputs.push_back(id);
    }
    for (NodeId id : outputs) stage.gives.push_back(slot_of(id));
    return outputs;
  }

  Graph absorb_constants(const Graph& subgraph, const Stage& stage) const {
    Graph result;
    result.symbols = graph_.symbols;
    std::vector<Value> inputs;
    for (NodeId id : subgraph.inputs()) inputs.push_back(result.add_input(subgraph[id].type));
    const size_t skipped = stage.operands.size() - inputs.size();
    for (size_t i = skipped; i < stage.operands.size(); ++i) {
      if (stage.operands[i] < 0)
        inputs[i - skipped] = copy_view_of_constant(graph_, stage.controls[0].operands[i], result);
    }
    for (Value output : inline_subgraph(subgraph, result, inputs)) result.outputs.push_back(output.id());
    return result;
  }

  std::vector<bool> members_of(int number, const std::vector<NodeId>& outputs) const {
    std::vector<bool> is_member(graph_.size());
    for (NodeId id : number == last() ? graph_.roots() : outputs) is_member[id] = true;
    for (const auto& [index, id] : graph_.input_writes) is_member[graph_.inputs()[index]] = number == last();
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (home_[id] == number && must_run(graph_[id])) is_member[id] = true;
      if (!is_member[id] || !is_made_in(number, id)) continue;
      for (NodeId operand : graph_[id].operands) is_member[operand] = true;
    }
    return is_member;
  }

  void extract(int number, const std::vector<NodeId>& outputs, Stage& stage) {
    Graph& piece = stage.graph;
    piece.symbols = graph_.symbols;
    const std::vector<bool> is_member = members_of(number, outputs);
    std::vector<Value> moved(graph_.size());
    std::vector<Value> operands;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!is_member[id]) continue;
      const Node& node = graph_[id];
      piece.origin = node.origin;
      if (!is_made_in(number, id)) {
        moved[id] = piece.add_input(node.type);
        stage.takes.push_back(take(id, stage));
        continue;
      }
      operands.clear();
      for (NodeId operand : node.operands) operands.push_back(moved[operand]);
      moved[id] = piece.add(node.op, operands, node.attributes);
    }
    for (NodeId id : outputs) piece.outputs.push_back(moved[id].id());
    if (number != last()) return;
    for (const auto& [name, id] : graph_.state_writes) piece.state_writes[name] = moved[id].id();
    for (const auto& [index, id] : graph_.input_writes) {
      const Value input = moved[graph_.inputs()[index]];
      piece.input_writes[static_cast<int>(input.attributes().integer("index"))] = moved[id].id();
    }
  }

  const Graph& graph_;
  /// The results of each branch, loop or measure, in order.
  std::vector<std::vector<NodeId>> groups_;
  /// The stage that computes each node.
  std::vector<int> home_;
  std::vector<int> slot_;
  std::vector<bool> is_passed_on_;
  Stages stages_;
};

}  // namespace

Stages split_into_stages(const Graph& graph) { return Splitter(graph).run(); }

}  // namespace kiln::engine
