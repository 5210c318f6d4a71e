#include <algorithm>

#include "engine/rewrites/matcher.h"
#include "engine/rewrites/rewrites.h"
#include "ir/builder.h"
#include "ir/quantized.h"

namespace kiln::engine {
namespace {

constexpr int kMaxSteps = 8;

Shape leading(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

class AttentionFinder : Matcher {
 public:
  explicit AttentionFinder(const Graph& graph) : Matcher(graph) {}

  std::optional<Value> operator()(const Rewriting& at) {
    note(at);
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
    return node.op == Op::Add || (scales && uniform_value(made(node.operands[1 - side])));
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
    const Value query = made(product.operands[0]);
    const Value key = made(product.operands[1]);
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
      const Value other = made(step.operands[step.operands[0] == path[i - 1] ? 1 : 0]);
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
};

// [..., groups, repeats, keys, depth], if `x` is that with its heads joined.
std::optional<Value> repeated_heads(Value x) {
  if (x.op() != Op::Reshape || x.rank() < 3 || x.operand(0).op() != Op::Broadcast) return std::nullopt;
  Shape joined = x.operand(0).shape();
  if (std::ssize(joined) != x.rank() + 1) return std::nullopt;
  *(joined.end() - 4) = *(joined.end() - 4) * *(joined.end() - 3);
  joined.erase(joined.end() - 3);
  return joined == x.shape() ? std::optional(x.operand(0)) : std::nullopt;
}

Value with_groups(Value x, Value like) {
  if (x.rank() < 3) return x;
  if (x.size(-3) == 1) return unsqueeze(x, -3);
  Shape shape = x.shape();
  *(shape.end() - 3) = like.size(-3);
  shape.insert(shape.end() - 3, like.size(-4));
  return reshape(x, shape);
}

}  // namespace

Graph find_attention(const Graph& graph) { return rewrite(graph, AttentionFinder(graph)); }

Graph share_grouped_heads(const Graph& graph) {
  return rewrite(graph, [](const Rewriting& at) -> std::optional<Value> {
    if (at.node.op != Op::Attention) return std::nullopt;
    const std::optional<Value> key = repeated_heads(at.operands[1]);
    const std::optional<Value> value = repeated_heads(at.operands[2]);
    if (!key || !value || key->size(-3) != value->size(-3)) return std::nullopt;
    std::vector operands{with_groups(at.operands[0], *key), *key, *value};
    if (at.operands.size() == 4) operands.push_back(with_groups(at.operands[3], *key));
    return reshape(at.graph.add(Op::Attention, operands, at.node.attributes), at.node.type.shape);
  });
}

}  // namespace kiln::engine
