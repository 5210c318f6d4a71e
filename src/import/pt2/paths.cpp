// The two graphs are aligned as two texts are by diff. A step that both take is kept once, and where its operands
// differ a branch computes just the steps that lead to them. So most layers stay outside any branch.
#include "import/pt2/paths.h"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>

#include "formats/json.h"
#include "ir/builder.h"
#include "ir/subgraphs.h"

namespace kiln {
namespace {

struct Side {
  const Graph& graph;
  /// What each node is in the joined graph, unless only this side computes it.
  std::map<NodeId, Value> shared;
};

// A pair of nodes, one of each side.
using Pair = std::array<NodeId, 2>;

class Joiner {
 public:
  Joiner(Graph& result, const Graph& when_true, const Graph& when_false)
      : result_(result), sides_{Side{when_true, {}}, Side{when_false, {}}} {
    result.symbols = when_true.symbols;
    for (NodeId id : when_false.inputs()) result.add_input(when_false[id].type);
    for (Side& side : sides_) {
      for (NodeId id = 0; id < side.graph.size(); ++id) {
        if (has_trait(side.graph[id].op, Trait::Leaf)) side.shared[id] = leaf(side.graph[id]);
      }
    }
  }

  void join(Value truth) {
    truth_ = truth;
    for (const Pair& pair : aligned()) share(pair);
    result_.origin = std::make_shared<const Origin>();
    const Graph& first = sides_[0].graph;
    const Graph& second = sides_[1].graph;
    std::vector<Pair> roots;
    for (size_t i = 0; i < first.outputs.size(); ++i) roots.push_back({first.outputs[i], second.outputs[i]});
    std::vector<NodeId*> written;
    for (const Side& side : sides_) {
      for (const auto& [name, id] : side.graph.state_writes) result_.state_writes[name] = id;
      for (const auto& [index, id] : side.graph.input_writes) result_.input_writes[index] = id;
    }
    for (auto& [name, id] : result_.state_writes) {
      roots.push_back({last_value(first, name), last_value(second, name)});
      written.push_back(&id);
    }
    for (auto& [index, id] : result_.input_writes) {
      roots.push_back({last_value(first, index), last_value(second, index)});
      written.push_back(&id);
    }
    const std::vector<Value> values = choose(roots, true);
    for (size_t i = 0; i < first.outputs.size(); ++i) result_.outputs.push_back(values[i].id());
    for (size_t i = 0; i < written.size(); ++i) *written[i] = values[first.outputs.size() + i].id();
  }

 private:
  static NodeId last_value(const Graph& graph, int input) {
    return graph.input_writes.contains(input) ? graph.input_writes.at(input) : graph.inputs()[input];
  }

  static NodeId last_value(const Graph& graph, const std::string& state) {
    if (graph.state_writes.contains(state)) return graph.state_writes.at(state);
    const auto reads = [&](const Node& node) { return node.op == Op::State && node.attributes.text("name") == state; };
    return static_cast<NodeId>(std::ranges::find_if(graph.nodes(), reads) - graph.nodes().begin());
  }

  Value leaf(const Node& node) {
    if (node.op == Op::Input) return {result_, result_.inputs().at(node.attributes.integer("index"))};
    std::string identity = to_text(node.type);
    if (node.op == Op::State) {
      identity = node.attributes.text("name");
    } else {
      identity.append(node.attributes.tensor("value").data<char>(), node.attributes.tensor("value").byte_size());
    }
    const auto [entry, is_new] = leaves_.try_emplace({node.op, identity});
    if (is_new) entry->second = result_.add(node.op, {}, node.attributes);
    return entry->second;
  }

  // Steps with the same key can be one. A weight is part of it, so that no branch has to copy one.
  static std::string key_of(const Side& side, const Node& node) {
    std::string key = message("{} {} {}", node.op, to_text(node.attributes), *node.origin);
    for (NodeId id : node.operands) {
      key += " " + to_text(side.graph[id].type);
      while (info(side.graph[id].op).kind == OpKind::View) id = side.graph[id].operands[0];
      if (side.graph[id].op == Op::State || side.graph[id].op == Op::Constant)
        key += std::to_string(side.shared.at(id).id());
    }
    return key;
  }

  // Up to the first size from the data, which each side knows under its own symbol.
  static std::vector<NodeId> steps_of(const Side& side) {
    std::vector<NodeId> steps;
    for (NodeId id = 0; id < side.graph.size(); ++id) {
      if (side.graph[id].op == Op::Measure || side.graph[id].attributes.has("finds")) break;
      if (!side.shared.contains(id)) steps.push_back(id);
    }
    return steps;
  }

  std::vector<Pair> aligned() const {
    std::unordered_map<std::string, std::vector<NodeId>> places;
    for (NodeId id : steps_of(sides_[1])) places[key_of(sides_[1], sides_[1].graph[id])].push_back(id);
    std::vector<Pair> pairs;
    for (NodeId id : steps_of(sides_[0])) {
      const std::vector<NodeId>& others = places[key_of(sides_[0], sides_[0].graph[id])];
      const auto next = std::ranges::upper_bound(others, pairs.empty() ? -1 : pairs.back()[1]);
      if (next != others.end()) pairs.push_back({id, *next});
    }
    return pairs;
  }

  void share(const Pair& pair) {
    const Node& node = sides_[0].graph[pair[0]];
    std::vector<Pair> operands;
    for (size_t i = 0; i < node.operands.size(); ++i)
      operands.push_back({node.operands[i], sides_[1].graph[pair[1]].operands[i]});
    result_.origin = node.origin;
    sides_[0].shared[pair[0]] = sides_[1].shared[pair[1]] =
        result_.add(node.op, choose(operands, false), node.attributes);
  }

  bool is_one_value(const Pair& pair) const {
    return sides_[0].shared.contains(pair[0]) && sides_[1].shared.contains(pair[1]) &&
           sides_[0].shared.at(pair[0]).id() == sides_[1].shared.at(pair[1]).id();
  }

  // The last choice also takes each side's own checks.
  std::vector<Value> choose(const std::vector<Pair>& pairs, bool is_last) {
    std::vector<Pair> open;
    for (const Pair& pair : pairs) {
      if (is_one_value(pair)) chosen_[pair] = sides_[0].shared.at(pair[0]);
      if (!chosen_.contains(pair)) open.push_back(pair);
    }
    if (!open.empty() || is_last) branch(open, is_last);
    std::vector<Value> values;
    for (const Pair& pair : pairs) values.push_back(chosen_.at(pair));
    return values;
  }

  void branch(const std::vector<Pair>& pairs, bool with_checks) {
    std::vector<Cone> cones;
    std::vector<Value> operands{truth_};
    std::map<NodeId, size_t> places;
    for (size_t number = 0; number < 2; ++number) {
      const Side& side = sides_.at(number);
      const auto is_own = [&](NodeId id) { return !side.shared.contains(id); };
      std::vector<NodeId> roots;
      for (const Pair& pair : pairs) roots.push_back(pair.at(number));
      for (NodeId id = 0; with_checks && id < side.graph.size(); ++id) {
        if (is_own(id) && must_run(side.graph[id])) roots.push_back(id);
      }
      for (NodeId id : cones.emplace_back(cone_of(side.graph, roots, is_own)).sources) {
        if (places.try_emplace(side.shared.at(id).id(), operands.size()).second) operands.push_back(side.shared.at(id));
      }
    }
    const auto subgraph_of = [&](size_t number) {
      Graph graph = start_subgraph(result_, operands);
      const std::vector<Value> inputs = inputs_of(graph);
      std::vector<Value> given;
      for (NodeId id : cones[number].sources) given.push_back(inputs[places.at(sides_.at(number).shared.at(id).id())]);
      std::vector<Value> outputs = inline_subgraph(cones[number].graph, graph, given);
      outputs.resize(pairs.size());
      if (outputs.empty()) outputs.push_back(inputs[0]);  // a branch with only checks still needs a node
      return finish_subgraph(graph, outputs, result_);
    };
    const Subgraph when_true = subgraph_of(0);
    const std::vector<Value> values = add_cond(truth_, operands, when_true, subgraph_of(1));
    for (size_t i = 0; i < pairs.size(); ++i) chosen_[pairs[i]] = values[i];
  }

  Graph& result_;
  std::array<Side, 2> sides_;
  Value truth_;
  std::map<std::pair<Op, std::string>, Value> leaves_;
  std::map<Pair, Value> chosen_;
};

// With a node for all the state that `other` writes.
Graph reading_writes_of(Graph graph, const Graph& other) {
  std::set<std::string> read;
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::State) read.insert(node.attributes.text("name"));
  }
  for (const auto& [name, id] : other.state_writes) {
    if (!read.contains(name)) graph.read_state(name, other[id].type);
  }
  return graph;
}

// All but the graph, which is empty.
Method outline_of(const Method& method, const Method& path) {
  Json structure = parse_json(method.structure);
  const Json other = parse_json(path.structure);
  const auto is_alike = [&](NodeId ours, NodeId theirs) {
    const Type& type = method.graph[ours].type;
    return type.dtype == path.graph[theirs].type.dtype && type.rank() == path.graph[theirs].type.rank();
  };
  require<UnsupportedError>(
      structure.at("result") == other.at("result") &&
          std::ranges::equal(method.graph.outputs, path.graph.outputs, is_alike),
      "{}() gives other kinds of results on its first call than on later ones. Call it once before compiling.",
      method.name);
  Json& layouts = structure.at("layouts");
  for (const Json& layout : other.at("layouts")) {
    if (std::find(layouts.begin(), layouts.end(), layout) == layouts.end()) layouts.push_back(layout);
  }
  return {method.name, {}, method.input_names, method.output_names, write_json(structure)};
}

Method joined(const Method& method, const Method& path, const std::function<Value(Graph&)>& takes_path) {
  Method result = outline_of(method, path);
  const Graph when_true = reading_writes_of(path.graph, method.graph);
  const Graph when_false = reading_writes_of(method.graph, path.graph);
  Joiner joiner(result.graph, when_true, when_false);
  joiner.join(takes_path(result.graph));
  result.graph = remove_dead_nodes(result.graph);
  return result;
}

Dim all_guards(const Graph& graph) {
  Dim all = 1;
  for (const Dim& guard : graph.guards) all = min(all, guard);
  return all;
}

}  // namespace

Method with_path_for_other_sizes(const Method& method, const Method& path) {
  const Dim holds = all_guards(path.graph);
  Method result = joined(method, path, [&](Graph& graph) { return not_equal(scalar(graph, DType::Int64, holds), 0); });
  if (const Dim either = max(all_guards(method.graph), holds); either != 1) result.graph.guards = {either};
  return result;
}

Method with_path_for_first_call(const Method& method, const Method& path, bool initializes) {
  Method result =
      joined(method, path, [](Graph& graph) { return ~graph.read_state(kIsInitialized, {DType::Bool, {}}); });
  if (initializes) result.graph.state_writes[kIsInitialized] = scalar(result.graph, DType::Bool, 1.0).id();
  result.graph.guards = method.graph.guards;
  result.graph.guards.insert(result.graph.guards.end(), path.graph.guards.begin(), path.graph.guards.end());
  return result;
}

}  // namespace kiln
