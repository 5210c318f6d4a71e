// A loop's gradient is two more loops. One repeats it and keeps each round's carried values; the other goes back
// through those, and differentiates one round at a time.
#include <algorithm>

#include "autodiff/backward.h"
#include "autodiff/subgraph_gradients.h"
#include "ir/control.h"

namespace kiln {
namespace {

// The limit of a loop that counts its first operand up from zero, as those from `repeat` do.
std::optional<Dim> stated_rounds(Value start, Graph test, Graph body) {
  const Value goes_on(test, test.outputs.at(0));
  const Value next(body, body.outputs.at(0));
  const bool counts = start.dtype() == DType::Int64 && uniform_value(start) == 0 && next.op() == Op::Add &&
                      next.operand(0).id() == body.inputs()[0] && uniform_value(next.operand(1)) == 1 &&
                      goes_on.op() == Op::Less && goes_on.operand(0).id() == test.inputs()[0];
  if (!counts) return std::nullopt;
  const Value limit = goes_on.operand(1);
  if (limit.op() == Op::Size) return max(limit.attributes().dim("value"), 0);
  const std::optional<double> fixed = uniform_value(limit);
  return fixed ? std::optional(max(static_cast<int64_t>(*fixed), 0)) : std::nullopt;
}

Dim counted_rounds(std::vector<Value> operands, int64_t carried, const Graph& test, const Graph& body) {
  Graph& graph = operands[0].graph();
  operands.insert(operands.begin(), scalar(graph, DType::Int64, 0.0));
  const auto with_counter = [&](const Graph& original, bool counts) {
    Graph subgraph = start_subgraph(graph, operands);
    const std::vector<Value> inputs = inputs_of(subgraph);
    std::vector<Value> outputs = inline_subgraph(original, subgraph, std::span(inputs).subspan(1));
    if (counts) outputs.insert(outputs.begin(), inputs[0] + 1);
    outputs.resize(counts ? carried + 1 : 1);
    return finish_subgraph(subgraph, outputs, graph);
  };
  const Subgraph goes_on = with_counter(test, false);
  return measure(add_loop(operands, carried + 1, goes_on, with_counter(body, true))[0], {"rounds"});
}

class LoopGradient {
 public:
  explicit LoopGradient(const Backward& back)
      : back_(back),
        carried_(back.attributes().integer("carried")),
        of_(back.attributes().integer("of")),
        body_(with_gradient_rules(*back.attributes().subgraph("body"))) {
    for (size_t i = 0; i < back.input_count(); ++i) operands_.push_back(back.input(i));
    const Graph& test = *back.attributes().subgraph("test");
    const std::optional<Dim> stated = stated_rounds(operands_[0], test, body_);
    rounds_ = stated ? *stated : counted_rounds(operands_, carried_, test, body_);
    sort_operands();
  }

  void contribute() const {
    std::vector<Value> given;
    for (int64_t index : summed_)
      given.push_back(index == of_ && of_ < carried_ ? back_.incoming() : full_like(operands_[index], 0));
    for (Value operand : with_history()) given.push_back(operand);
    given.push_back(back_.incoming());
    const std::vector<Value> results =
        repeat(rounds_, given, std::ssize(summed_),
               [&](Value round, std::span<const Value> inputs) { return undo_round((rounds_ - 1) - round, inputs); });
    auto result = results.begin();
    for (int64_t index : summed_) back_.contribute(index, *result++);
    for (NodeId id : lookups_) {
      const int64_t index = shared_operand(body_[id].operands[0]);
      const Value rows = *result++;
      back_.contribute(index, put(full_like(operands_[index], 0), *result++, rows, 0, true));
    }
  }

 private:
  // The place of a shared operand that needs a gradient, or else -1.
  int64_t shared_operand(NodeId id) const {
    const int64_t index = body_[id].op == Op::Input ? body_[id].attributes.integer("index") : -1;
    return index >= carried_ && back_.needs(index) ? index : -1;
  }

  // A sequence of which each round reads one row would cost its whole length in every round if it were summed.
  void sort_operands() {
    std::vector<int> uses = body_.use_counts();
    for (NodeId id = 0; id < body_.size(); ++id) {
      const Node& node = body_[id];
      if (node.op != Op::Take || node.attributes.integer("axis") != 0 || node.type.shape[0] != 1 ||
          shared_operand(node.operands[0]) < 0)
        continue;
      lookups_.push_back(id);
      --uses[node.operands[0]];
    }
    for (int64_t index = 0; index < std::ssize(operands_); ++index) {
      const bool flows = index < carried_ || (back_.needs(index) && uses[body_.inputs()[index]] > 0);
      if (flows && is_floating(operands_[index].dtype())) summed_.push_back(index);
    }
  }

  // The operands, each carried one as a stack of what it was when each round began.
  std::vector<Value> with_history() const {
    const std::vector<Value> results =
        repeat(rounds_, operands_, carried_, [&](Value round, std::span<const Value> inputs) {
          std::vector<Value> outputs = inline_subgraph(body_, round.graph(), inputs);
          outputs.resize(carried_);
          outputs.insert(outputs.end(), inputs.begin(), inputs.begin() + carried_);
          return outputs;
        });
    std::vector<Value> history = operands_;
    std::copy(results.begin() + carried_, results.end(), history.begin());
    return history;
  }

  // Is given the gradients so far, the history and the incoming gradient. Returns the new gradients, and then each
  // lookup's gradient and index.
  std::vector<Value> undo_round(Value round, std::span<const Value> given) const {
    Graph& graph = round.graph();
    std::vector<Value> inputs(given.begin() + std::ssize(summed_), given.end() - 1);
    for (int64_t i = 0; i < carried_; ++i) inputs[i] = take(inputs[i], round, 0);
    std::vector<Value> variables;
    for (int64_t index : summed_) variables.push_back(inputs[index]);
    const std::vector<Value> outputs =
        inline_subgraph(body_, graph, inputs, [&](const Rewriting& at) -> std::optional<Value> {
          if (std::ranges::count(lookups_, at.id) == 0) return std::nullopt;
          return variables.emplace_back(
              graph.add(Op::Take, {detach(at.operands[0]), at.operands[1]}, at.node.attributes));
        });
    std::vector<Value> reached;
    std::vector<Value> incoming;
    for (size_t i = 0; i < summed_.size() && summed_[i] < carried_; ++i) {
      reached.push_back(outputs[summed_[i]]);
      incoming.push_back(given[i]);
    }
    if (of_ >= carried_) {
      reached.push_back(outputs[of_]);
      incoming.push_back(take(given.back(), round, 0));
    }
    const std::vector<Value> gradients = pull_back(reached, incoming, variables);
    std::vector<Value> results;
    for (size_t i = 0; i < summed_.size(); ++i)
      results.push_back(summed_[i] < carried_ ? gradients[i] : gradients[i] + given[i]);
    for (size_t i = summed_.size(); i < variables.size(); ++i)
      results.insert(results.end(), {gradients[i], variables[i].operand(1)});
    return results;
  }

  const Backward& back_;
  int64_t carried_;
  int64_t of_;
  Graph body_;
  std::vector<Value> operands_;
  Dim rounds_;
  /// The operands whose gradients the backward loop carries, in order.
  Sizes summed_;
  /// The body's nodes that read one row of a shared operand.
  std::vector<NodeId> lookups_;
};

}  // namespace

void loop_rule(const Backward& back) { LoopGradient(back).contribute(); }

}  // namespace kiln
