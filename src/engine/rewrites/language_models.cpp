// Layers that language models write out in several operators.
#include "engine/rewrites/matcher.h"
#include "engine/rewrites/rewrites.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

// If `factor` is `rsqrt(mean(x * x) + epsilon)` along the last axis.
std::optional<double> epsilon_of(const Matcher& old, NodeId x, NodeId factor) {
  const Node* root = old.inner(factor, Op::Rsqrt);
  const Node* shifted = root != nullptr ? old.inner(root->operands[0], Op::Add) : nullptr;
  const Node* mean = shifted != nullptr ? old.inner(shifted->operands[0], Op::Div) : nullptr;
  const Node* total = mean != nullptr ? old.inner(mean->operands[0], Op::Sum) : nullptr;
  const Node* square = total != nullptr ? old.inner(total->operands[0], Op::Mul) : nullptr;
  const Value row = old.made(x);
  if (square == nullptr || square->operands != std::vector{x, x} || !row.size(-1).is_constant() ||
      total->attributes.integers("axes") != Sizes{row.rank() - 1} ||
      uniform_value(old.made(mean->operands[1])) != row.size(-1).constant()) {
    return std::nullopt;
  }
  return uniform_value(old.made(shifted->operands[1]));
}

std::optional<Value> as_rms_norm(const Matcher& old, const Rewriting& at, size_t side) {
  const Value x = at.operands[side];
  const Value other = at.operands[1 - side];
  if (x.type() != at.node.type || x.rank() == 0) return std::nullopt;
  const Type row{x.dtype(), {x.size(-1)}};
  if (const std::optional<double> epsilon = epsilon_of(old, at.node.operands[side], at.node.operands[1 - side]))
    return at.graph.add(Op::RmsNorm, {x, full(at.graph, row, 1)}, {{"epsilon", *epsilon}});
  const bool weighs = x.op() == Op::RmsNorm && old.inner(at.node.operands[side], Op::Mul) != nullptr &&
                      uniform_value(x.operand(1)) == 1 && other.shape() == row.shape;
  return weighs ? std::optional(at.graph.add(Op::RmsNorm, {x.operand(0), other}, x.attributes())) : std::nullopt;
}

// `turned` is `concat(-second, first) * sin`, and `straight` any product of the same shape.
std::optional<Value> as_halves(const Matcher& old, const Rewriting& at, NodeId straight, NodeId turned) {
  const Node* plain = old.inner(straight, Op::Mul);
  const Node* scaled = old.inner(turned, Op::Mul);
  const Node* joined = scaled != nullptr ? old.inner(scaled->operands[0], Op::Concat) : nullptr;
  if (plain == nullptr || joined == nullptr || joined->operands.size() != 2 || joined->type != at.node.type ||
      joined->attributes.integer("axis") != at.node.type.rank() - 1) {
    return std::nullopt;
  }
  const Value negated = old.made(joined->operands[0]);
  const Value first = old.made(joined->operands[1]);
  if (old.inner(joined->operands[0], Op::Neg) == nullptr || negated.type() != first.type()) return std::nullopt;
  // All the slices come first, so that nothing ends the loop between its halves.
  std::vector<Value> parts;
  for (NodeId id : {plain->operands[0], plain->operands[1], scaled->operands[1]}) {
    const Value whole = broadcast(old.made(id), at.node.type.shape);
    for (int64_t half = 0; half < 2; ++half) parts.push_back(slice(whole, -1, first.size(-1) * half, first.size(-1)));
  }
  // They share their operands, which is what joins two loops.
  const auto same_as = [](Value part, Value known) {
    const bool is_same = known.op() == Op::Slice && part.op() == Op::Slice &&
                         known.operand(0).id() == part.operand(0).id() &&
                         to_text(known.attributes()) == to_text(part.attributes());
    return is_same ? known : part;
  };
  const Value second = negated.operand(0);
  const Value low = same_as(parts[0], first) * same_as(parts[2], first) - second * parts[4];
  const Value high = same_as(parts[1], second) * same_as(parts[3], second) + first * parts[5];
  return concat({low, high}, -1);
}

template <class Rule>
Graph rewrite_pairs(const Graph& graph, Op op, const Rule& rule) {
  Matcher old(graph);
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    old.note(at);
    if (at.node.op != op || at.node.type.dtype != DType::Float32) return std::nullopt;
    const std::optional<Value> found = rule(old, at, 0);
    return found ? found : rule(old, at, 1);
  });
}

}  // namespace

Graph find_rms_norms(const Graph& graph) { return rewrite_pairs(graph, Op::Mul, as_rms_norm); }

Graph fuse_rotary_embeddings(const Graph& graph) {
  return rewrite_pairs(graph, Op::Add, [](const Matcher& old, const Rewriting& at, size_t side) {
    return as_halves(old, at, at.node.operands[side], at.node.operands[1 - side]);
  });
}

}  // namespace kiln::engine
