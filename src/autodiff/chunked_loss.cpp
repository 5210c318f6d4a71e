#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "autodiff/recompute.h"
#include "ir/recomputation.h"
#include "ir/rewrite.h"

namespace kiln {
namespace {

constexpr int64_t kMostChunks = 8;
// Fewer rows would wait for the weights to come from memory.
constexpr int64_t kLeastRows = 128;
constexpr int64_t kLeastClasses = 1024;

// The way from a product to the scores that a loss reads, the last step first.
struct Head {
  NodeId product;
  std::vector<NodeId> steps;
  /// Over the classes of the log probabilities, as label smoothing takes it.
  std::optional<NodeId> sum;
};

std::optional<NodeId> sum_over_classes(const Graph& graph, NodeId scores) {
  const Sizes axes{graph[scores].attributes.integer("axis")};
  for (NodeId id = scores + 1; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::Sum && node.operands[0] == scores && node.attributes.integers("axes") == axes) return id;
  }
  return std::nullopt;
}

bool is_one_for_each_class(const Shape& shape, int rank, int64_t axis) {
  const int64_t own = axis - rank + std::ssize(shape);
  return product(shape) == 1 || (own >= 0 && product(shape) == shape[own]);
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
  Head head{scores.operands[0], {}, sum_over_classes(graph, pick.operands[0])};
  if (uses[pick.operands[0]] != (head.sum ? 2 : 1) || head.sum.value_or(id) < id) return std::nullopt;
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
  explicit Chunker(const Graph& graph) : graph_(graph), uses_(graph.use_counts()), made_(graph.size()) {}

  Value operator()(const Rewriting& at) {
    for (size_t i = 0; i < at.operands.size(); ++i) made_[at.node.operands[i]] = at.operands[i];
    around_ = segment_started_by(at.node).value_or(around_);
    if (sums_.contains(at.id)) return sums_.at(at.id);
    const std::optional<Head> head = head_of(graph_, uses_, at.id);
    return head ? in_chunks(at, *head) : at.copy();
  }

 private:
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

  Value in_chunks(const Rewriting& at, const Head& head) {
    // Each chunk is split off the rest, so that its gradient is put in place as soon as it exists.
    Value rest = rows_of(head, at.node.attributes.integer("axis"));
    const Dim count = rest.size(0);
    const Value labels = reshape(at.operands[1], {count, 1});
    const auto chunks = static_cast<int64_t>(std::min<double>(kMostChunks, std::ceil(count.bounds().max / kLeastRows)));
    const Dim most = max(ceil_divide(count, chunks), count.is_constant() ? 1 : kLeastRows);
    std::vector<Value> picked;
    std::vector<Value> sums;
    Dim start = 0;
    for (int64_t i = 1; i <= chunks; ++i) {
      const Dim end = i == chunks ? count : min(most * i, count);
      const Value own_labels = slice(labels, 0, start, end - start);
      start_segment(at.graph, Recomputation::Deferred);
      const Value scores = scores_of(head, slice(rest, 0, 0, end - start));
      at.graph.origin = at.node.origin;
      const Value log_probabilities = along(Op::LogSoftmax, scores, 1, graph_[at.node.operands[0]].attributes);
      picked.push_back(gather(log_probabilities, own_labels, 1));
      if (head.sum) sums.push_back(sum(log_probabilities, {1}));
      start_segment(at.graph, around_);
      rest = slice(rest, 0, end - start, count - end);
      start = end;
    }
    if (head.sum) sums_[*head.sum] = reshape(concat(sums, 0), at.node.type.shape);
    return reshape(concat(picked, 0), at.node.type.shape);
  }

  const Graph& graph_;
  std::vector<int> uses_;
  /// What each node that has been an operand so far became.
  std::vector<Value> made_;
  /// What takes the place of each `Head::sum`.
  std::map<NodeId, Value> sums_;
  Recomputation around_ = Recomputation::Nothing;
};

}  // namespace

Graph chunk_losses(const Graph& forward) { return remove_dead_nodes(rewrite(forward, Chunker(forward))); }

}  // namespace kiln
