#include <algorithm>

#include "engine/rewrites/rewrites.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"

namespace kiln::engine {
namespace {

constexpr int kMaxSteps = 8;

Shape leading(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

class AttentionFinder {
 public:
  explicit AttentionFinder(const Graph& graph) : graph_(graph), uses_(graph.use_counts()), made_(graph.size()) {}

  std::optional<Value> operator()(const Rewriting& at) {
    for (size_t i = 0; i < at.operands.size(); ++i) made_[at.node.operands[i]] = at.operands[i];
    return at.node.op == Op::MatMul ? join(at) : std::nullopt;
  }

 private:
  /// The steps from the product of queries and keys, which comes first, to `id`.
  std::vector<NodeId> path_to(NodeId id, int steps = kMaxSteps) const {
    const Node& node = graph_[id];
    if (uses_[id] != 1 || steps == 0 || node.type.rank() < 2) return {};
    if (node.op == Op::MatMul) return {id};
    for (size_t side = 0; side < node.operands.size(); ++side) {
      if (!passes_scores(node, side)) continue;
      std::vector<NodeId> path = path_to(node.operands[side], steps - 1);
      if (path.empty()) continue;
      path.push_back(id);
      return path;
    }
    return {};
  }

  bool passes_scores(const Node& node, size_t side) const {
    const Shape& from = graph_[node.operands[side]].type.shape;
    if (node.op == Op::Reshape)
      return from.size() >= 2 && std::equal(from.end() - 2, from.end(), node.type.shape.end() - 2);
    if (from != node.type.shape) return false;
    const bool scales = node.op == Op::Mul || (node.op == Op::Div && side == 0);
    return node.op == Op::Add || (scales && uniform_value(made_[node.operands[1 - side]]));
  }

  std::optional<Value> join(const Rewriting& at) const {
    const Node& softmax = graph_[at.node.operands[0]];
    if (softmax.op != Op::Softmax || uses_[at.node.operands[0]] != 1 || softmax.type.dtype != DType::Float32 ||
        softmax.attributes.integer("axis") != softmax.type.rank() - 1) {
      return std::nullopt;
    }
    const std::vector<NodeId> path = path_to(softmax.operands[0]);
    if (path.empty()) return std::nullopt;
    const Node& product = graph_[path[0]];
    const Value query = made_[product.operands[0]];
    const Value key = made_[product.operands[1]];
    const Shape batch = leading(softmax.type.shape);
    const auto has_batch = [&](Value x) { return leading(x.shape()) == batch; };
    if (product.type.shape != softmax.type.shape || !has_batch(query) || !has_batch(key) || !has_batch(at.operands[1]))
      return std::nullopt;

    double scale = 1;
    std::optional<Value> mask;
    for (size_t i = 1; i < path.size(); ++i) {
      const Node& step = graph_[path[i]];
      if (step.op == Op::Reshape) {
        if (mask) mask = reshape(broadcast(*mask, graph_[path[i - 1]].type.shape), step.type.shape);
        continue;
      }
      const Value other = made_[step.operands[step.operands[0] == path[i - 1] ? 1 : 0]];
      if (step.op == Op::Add) {
        mask = mask ? *mask + other : other;
        continue;
      }
      const double factor = step.op == Op::Mul ? uniform_value(other).value() : 1 / uniform_value(other).value();
      scale *= factor;
      if (mask) mask = *mask * factor;
    }
    std::vector<Value> operands{query, transpose(key), at.operands[1]};
    if (mask) operands.push_back(*mask);
    return at.graph.add(Op::Attention, operands,
                        with_products({{"scale", scale}, {"unsafe", flag(!softmax.attributes.flag("safe"))}},
                                      products_in(product.attributes)));
  }

  const Graph& graph_;
  std::vector<int> uses_;
  std::vector<Value> made_;
};

}  // namespace

Graph find_attention(const Graph& graph) { return rewrite(graph, AttentionFinder(graph)); }

}  // namespace kiln::engine
