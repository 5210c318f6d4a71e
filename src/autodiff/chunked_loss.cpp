#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "autodiff/recompute.h"
#include "ir/control.h"
#include "ir/recomputation.h"
#include "ir/rewrite.h"

namespace kiln {
namespace {

constexpr int64_t kMostChunks = 8;
// Fewer rows would wait for the weights to come from memory.
constexpr int64_t kLeastRows = 128;
constexpr int64_t kLeastClasses = 1024;
// The rows that count are rounded up to so many parts of all rows, since each new number binds the step again.
constexpr int64_t kRowParts = 32;

// The way from a product to the scores that a loss reads, the last step first.
struct Head {
  NodeId product;
  std::vector<NodeId> steps;
  /// Over the classes of the log probabilities, as label smoothing takes it, and their weights in it.
  std::optional<NodeId> sum;
  std::optional<NodeId> class_weights;
  /// False for the rows whose results are thrown away, if the method's inputs say which those are.
  std::optional<NodeId> counted;
};

bool is_one_for_each_class(const Shape& shape, int rank, int64_t axis) {
  const int64_t own = axis - rank + std::ssize(shape);
  return product(shape) == 1 || (own >= 0 && product(shape) == shape[own]);
}

bool is_view_of_earlier(const Graph& graph, NodeId id, NodeId limit) {
  while (id > limit && (info(graph[id].op).kind == OpKind::View || graph[id].op == Op::Cast))
    id = graph[id].operands[0];
  return id < limit;
}

// Whether nothing but the pick and such a sum reads the log probabilities.
bool find_sum(const Graph& graph, const std::vector<int>& uses, NodeId pick, Head& head) {
  NodeId summed = graph[pick].operands[0];
  if (uses[summed] != 2) return uses[summed] == 1;
  const Type& type = graph[summed].type;
  const int64_t axis = graph[summed].attributes.integer("axis");
  for (NodeId id = pick + 1; id < graph.size() && !head.sum; ++id) {
    const Node& node = graph[id];
    if (node.operands.empty() || node.operands[0] != summed) continue;
    if (node.op == Op::Sum && node.attributes.integers("axes") == Sizes{axis}) {
      head.sum = id;
    } else if (node.op == Op::Mul && !head.class_weights && uses[id] == 1 && node.type == type &&
               is_one_for_each_class(graph[node.operands[1]].type.shape, type.rank(), axis) &&
               is_view_of_earlier(graph, node.operands[1], pick)) {
      head.class_weights = node.operands[1];
      summed = id;
    }
  }
  return head.sum.has_value();
}

// The node and all that it is computed from, in order, but for what `is_known`.
template <class Known>
std::set<NodeId> ancestors_of(const Graph& graph, NodeId id, const Known& is_known) {
  std::set<NodeId> found;
  for (std::vector waiting{id}; !waiting.empty();) {
    const NodeId next = waiting.back();
    waiting.pop_back();
    if (!is_known(next) && found.insert(next).second)
      std::ranges::copy(graph[next].operands, std::back_inserter(waiting));
  }
  return found;
}

// Whether it can be computed before all else, at no cost to speak of.
bool comes_from_labels(const Graph& graph, NodeId mask) {
  return std::ranges::none_of(ancestors_of(graph, mask, [](NodeId) { return false; }), [&](NodeId id) {
    return is_floating(graph[id].type.dtype) || is_control(graph[id].op) ||
           std::ranges::any_of(symbols_of(graph[id]), [&](int symbol) { return graph.symbols[symbol].from_data; });
  });
}

// The mask of the one `where` that every use of the picked scores passes, row by row, as `ignore_index` leaves it.
std::optional<NodeId> mask_of(const Graph& graph, NodeId pick, std::optional<NodeId> sum) {
  const Shape& shape = graph[pick].type.shape;
  std::set losses{pick, sum.value_or(pick)};
  const auto is_loss = [&](NodeId id) { return losses.contains(id); };
  std::optional<NodeId> mask;
  for (NodeId id = pick + 1; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (std::ranges::none_of(node.operands, is_loss)) continue;
    if (info(node.op).kind != OpKind::Pointwise || node.type.shape != shape || !is_floating(node.type.dtype))
      return std::nullopt;
    if (node.op == Op::Where && !mask && !is_loss(node.operands[2])) {
      mask = node.operands[0];
    } else {
      losses.insert(id);
    }
  }
  const bool holds = mask && graph[*mask].type.shape == shape && std::ranges::none_of(graph.roots(), is_loss);
  return holds && comes_from_labels(graph, *mask) ? mask : std::nullopt;
}

// Where the classes lie in the node's first operand, if the node treats each row on its own.
std::optional<int64_t> class_axis_before(const Graph& graph, const Node& node, int64_t axis) {
  const Shape& before = graph[node.operands[0]].type.shape;
  const auto provided = [](bool holds, int64_t result) { return holds ? std::optional(result) : std::nullopt; };
  switch (node.op) {
    case Op::Permute: return node.attributes.integers("order")[axis];
    case Op::Slice: return provided(node.attributes.integer("axis") != axis, axis);
    case Op::Reshape:
      return provided(axis == node.type.rank() - 1 && !before.empty() && before.back() == node.type.shape.back(),
                      std::ssize(before) - 1);
    default:
      return provided(info(node.op).kind == OpKind::Pointwise && before == node.type.shape &&
                          std::all_of(node.operands.begin() + 1, node.operands.end(),
                                      [&](NodeId id) {
                                        return is_one_for_each_class(graph[id].type.shape, node.type.rank(), axis);
                                      }),
                      axis);
  }
}

std::optional<Head> head_of(const Graph& graph, const std::vector<int>& uses, NodeId id) {
  const Node& pick = graph[id];
  if (pick.op != Op::Gather || graph[pick.operands[0]].op != Op::LogSoftmax) return std::nullopt;
  const Node& scores = graph[pick.operands[0]];
  std::optional<int64_t> axis = scores.attributes.integer("axis");
  Shape one_each = scores.type.shape;
  const Dim classes = std::exchange(one_each[*axis], 1);
  if (pick.attributes.integer("axis") != axis || pick.type.shape != one_each || classes.bounds().min < kLeastClasses ||
      product(one_each).bounds().max <= kLeastRows) {
    return std::nullopt;
  }
  Head head{scores.operands[0]};
  if (!find_sum(graph, uses, id, head)) return std::nullopt;
  head.counted = mask_of(graph, id, head.sum);
  for (; uses[head.product] == 1 && !graph[head.product].operands.empty();
       head.product = graph[head.product].operands[0]) {
    const Node& node = graph[head.product];
    if (node.op == Op::MatMul) {
      // With no axis of positions it is a classifier, whose batches are small.
      const bool has_many_rows = node.type.rank() > 2 || product(one_each).bounds().min > kLeastRows;
      const bool fits = has_many_rows && axis == node.type.rank() - 1 && graph[node.operands[1]].type.rank() == 2;
      return fits ? std::optional(head) : std::nullopt;
    }
    axis = class_axis_before(graph, node, *axis);
    if (!axis) return std::nullopt;
    head.steps.push_back(head.product);
  }
  return std::nullopt;
}

class Chunker {
 public:
  explicit Chunker(const Graph& graph) : graph_(graph), made_(graph.size()) {
    const std::vector<int> uses = graph.use_counts();
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (const std::optional<Head> head = head_of(graph, uses, id)) heads_.emplace(id, *head);
    }
  }

  Graph run() {
    result_.symbols = graph_.symbols;
    result_.guards = graph_.guards;
    for (NodeId id : graph_.inputs()) made(id);
    // A size from the data ends a plan, so these come before all the work.
    for (const auto& [id, head] : heads_) {
      if (head.counted) rows_kept_[id] = measure_rows(flatten(made(*head.counted)));
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      around_ = segment_started_by(graph_[id]).value_or(around_);
      heads_.contains(id) ? in_chunks(id, heads_.at(id)) : copy(id);
    }
    for (NodeId id : graph_.outputs) result_.outputs.push_back(made_[id].id());
    for (const auto& [name, id] : graph_.state_writes) result_.state_writes[name] = made_[id].id();
    for (const auto& [index, id] : graph_.input_writes) result_.input_writes[index] = made_[id].id();
    return remove_dead_nodes(result_);
  }

 private:
  bool is_made(NodeId id) const { return made_[id].id() >= 0; }

  void copy(NodeId id) {
    if (is_made(id)) return;
    std::vector<Value> operands;
    for (NodeId operand : graph_[id].operands) operands.push_back(made_[operand]);
    result_.origin = graph_[id].origin;
    made_[id] = result_.add(graph_[id].op, operands, graph_[id].attributes);
  }

  // Ahead of its turn, if need be.
  Value made(NodeId id) {
    for (NodeId each : ancestors_of(graph_, id, [&](NodeId other) { return is_made(other); })) copy(each);
    return made_[id];
  }

  // The symbol counts parts, so that it has a bound and the memory can be known beforehand.
  static Dim measure_rows(Value counted) {
    const Dim all = counted.size(0);
    const Value parts = (sum(cast(counted, DType::Int64), {0}) * Dim(kRowParts) + (all - 1)) / max(all, 1);
    return ceil_divide(all * measure(maximum(parts, 1), {"labelled", 1, kRowParts}), kRowParts);
  }

  // The product's input through the views that its result went through, as a matrix.
  Value rows_of(const Head& head, int64_t class_axis) const {
    Value x = made_[graph_[head.product].operands[0]];
    const Dim inputs = x.size(-1);
    for (size_t i = head.steps.size(); i-- > 0;) {
      const Node& node = graph_[head.steps[i]];
      if (node.op == Op::Reshape) {
        Shape shape = node.type.shape;
        shape.back() = inputs;
        x = reshape(x, shape);
      } else if (info(node.op).kind == OpKind::View) {
        x = x.graph().add(node.op, {x}, node.attributes);
      }
    }
    Sizes order = axis_range(0, x.rank());
    std::rotate(order.begin() + class_axis, order.begin() + class_axis + 1, order.end());
    x = permute(x, order);
    return reshape(x, {product(x.shape().without_last(1)), inputs});
  }

  Value scores_of(const Head& head, Value rows) const {
    Graph& graph = rows.graph();
    const Node& layer = graph_[head.product];
    Value weights = made_[layer.operands[1]];
    // A transpose of its own lets each chunk's gradient be added to the others' as it is made.
    if (weights.op() == Op::Permute) weights = graph.add(Op::Permute, {weights.operand(0)}, weights.attributes());
    graph.origin = layer.origin;
    Value x = graph.add(Op::MatMul, {rows, weights}, layer.attributes);
    for (size_t i = head.steps.size(); i-- > 0;) {
      const Node& node = graph_[head.steps[i]];
      if (info(node.op).kind == OpKind::View) continue;
      std::vector operands{x};
      for (NodeId id : std::span(node.operands).subspan(1))
        operands.push_back(made_[id].rank() > 0 ? flatten(made_[id]) : made_[id]);
      x = graph.add(node.op, operands, node.attributes);
    }
    return x;
  }

  void in_chunks(NodeId id, const Head& head) {
    const Node& pick = graph_[id];
    const std::optional class_weights = head.class_weights ? std::optional(made(*head.class_weights)) : std::nullopt;
    result_.origin = pick.origin;
    // Each chunk is split off the rest, so that its gradient is put in place as soon as it exists.
    Value rest = rows_of(head, pick.attributes.integer("axis"));
    Value labels = reshape(made_[pick.operands[1]], {rest.size(0), 1});
    const auto chunks =
        static_cast<int64_t>(std::min<double>(kMostChunks, std::ceil(rest.size(0).bounds().max / kLeastRows)));
    std::optional<Value> places;
    if (head.counted) {
      const Value counted = flatten(made_[*head.counted]);
      const Value positions = result_.add(Op::TruePositions, {counted}, {{"count", rows_kept_.at(id)}});
      rest = take(rest, positions, 0);
      labels = take(labels, positions, 0);
      // A row that is left out gets a neighbour's result, which the mask then drops.
      places = maximum(along(Op::CumSum, cast(counted, DType::Int64), 0) - 1, 0);
    }
    const Dim count = rest.size(0);
    const Dim most = max(ceil_divide(count, chunks), count.is_constant() ? 1 : kLeastRows);
    std::vector<Value> picked;
    std::vector<Value> sums;
    Dim start = 0;
    for (int64_t i = 1; i <= chunks; ++i) {
      const Dim end = i == chunks ? count : min(most * i, count);
      const Value own_labels = slice(labels, 0, start, end - start);
      start_segment(result_, Recomputation::Deferred);
      const Value scores = scores_of(head, slice(rest, 0, 0, end - start));
      result_.origin = pick.origin;
      const Value log_probabilities = along(Op::LogSoftmax, scores, 1, graph_[pick.operands[0]].attributes);
      picked.push_back(gather(log_probabilities, own_labels, 1));
      if (head.sum)
        sums.push_back(sum(class_weights ? log_probabilities * flatten(*class_weights) : log_probabilities, {1}));
      start_segment(result_, around_);
      rest = slice(rest, 0, end - start, count - end);
      start = end;
    }
    const auto joined = [&](const std::vector<Value>& parts) {
      return reshape(places ? take(concat(parts, 0), *places, 0) : concat(parts, 0), pick.type.shape);
    };
    if (head.sum) made_[*head.sum] = joined(sums);
    made_[id] = joined(picked);
  }

  const Graph& graph_;
  /// By the node that picks each row's label.
  std::map<NodeId, Head> heads_;
  std::map<NodeId, Dim> rows_kept_;
  Graph result_;
  std::vector<Value> made_;
  Recomputation around_ = Recomputation::Nothing;
};

}  // namespace

Graph chunk_losses(const Graph& forward) { return Chunker(remove_dead_nodes(forward)).run(); }

}  // namespace kiln
