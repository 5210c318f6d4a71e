// In the new graph a half-precision value is either still 16 bits, if it has only been read or moved, or float32 and
// not yet rounded.
#include <algorithm>
#include <unordered_map>

#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/layer_weights.h"
#include "passes/passes.h"

namespace kiln {
namespace {

// Such a result is often taken from its operand, and the two must then agree.
bool takes_whole_part(const Node& node) {
  return node.op == Op::Floor || node.op == Op::Round || node.op == Op::Trunc || node.op == Op::Rem ||
         (node.op == Op::Cast && !is_floating(node.type.dtype));
}

// Whether the least change in an operand can change the result a lot.
bool is_discontinuous(Op op) {
  return has_trait(op, Trait::Comparison | Trait::ArgReduction) || op == Op::ArgSort || op == Op::MaxPoolIndex ||
         op == Op::CumArgMax || op == Op::CumArgMin || op == Op::SearchSorted;
}

bool only_moves(const Node& node) {
  if (has_trait(node.op, Trait::Movement) || node.op == Op::Take || node.op == Op::Gather) return true;
  return (node.op == Op::Put || node.op == Op::Scatter) && !node.attributes.flag("accumulate");
}

bool multiplies(Op op) { return has_trait(op, Trait::Contraction) || op == Op::Attention || op == Op::AttentionGrad; }

class Widener {
 public:
  explicit Widener(const Graph& graph) : graph_(graph), is_root_(graph.size()), is_rounded_(graph.size()) {
    for (NodeId id : graph.roots()) is_root_[id] = true;
    for (NodeId id = graph.size(); id-- > 0;) {
      const Node& node = graph[id];
      const bool passes_on = only_moves(node) || (node.op == Op::Cast && !is_half(node.type.dtype));
      if (!takes_whole_part(node) && !(is_rounded_[id] && passes_on)) continue;
      for (NodeId operand : node.operands) is_rounded_[operand] = true;
    }
  }

  std::optional<Value> operator()(const Rewriting& at) {
    const DType dtype = at.node.type.dtype;
    const auto was_half = [&](NodeId id) { return is_half(graph_[id].type.dtype); };
    if (!is_half(dtype) && std::ranges::none_of(at.node.operands, was_half)) return std::nullopt;
    const Value result = compute(at);
    if (is_rounded_[at.id]) return convert(result, dtype);
    if (!is_root_[at.id] || result.dtype() == dtype) return result;
    const Value stored = convert(result, dtype);
    unrounded_[stored.id()] = result;
    return stored;
  }

 private:
  enum class Use : uint8_t { Arithmetic, Product, Weights };

  Value operand(const Rewriting& at, size_t index) const {
    const auto found = unrounded_.find(at.operands[index].id());
    return found != unrounded_.end() ? found->second : at.operands[index];
  }
  Value as_it_was(const Rewriting& at, size_t index) const {
    return convert(at.operands[index], graph_[at.node.operands[index]].type.dtype);
  }

  // The cast goes beneath the views that keep every element, where patterns do not meet it.
  static Value wide(Value x, Use use) {
    if (!is_half(x.dtype())) return x;
    std::vector<Value> views;
    for (; info(x.op()).kind == OpKind::View && x.op() != Op::Slice; x = x.operand(0)) views.push_back(x);
    if (use != Use::Arithmetic && x.op() == Op::Cast && x.operand(0).dtype() == DType::Float32) {
      x = x.operand(0);
    } else {
      x = use == Use::Weights ? dequantize(x, format_of(x.dtype())) : convert(x, DType::Float32);
    }
    for (size_t i = views.size(); i-- > 0;) x = x.graph().add(views[i].op(), {x}, views[i].attributes());
    return x;
  }

  static Use use_of(const Rewriting& at, size_t index) {
    const Op op = at.node.op;
    if (!multiplies(op)) return Use::Arithmetic;
    const Value x = at.operands[index];
    if (op == Op::Conv && index == 1 && x.op() == Op::Constant &&
        gains_from_narrow_weights(evaluate(x.shape(), {}), at.node.attributes.integer("groups"))) {
      return Use::Weights;
    }
    const bool is_read_narrow = op == Op::MatMul ? index == 1 : op == Op::Attention && (index == 1 || index == 2);
    return is_read_narrow ? Use::Weights : Use::Product;
  }

  Value recast(const Rewriting& at) const {
    const DType dtype = at.node.type.dtype;
    if (!is_floating(dtype)) return convert(wide(as_it_was(at, 0), Use::Arithmetic), dtype);
    const Value x = wide(operand(at, 0), Use::Arithmetic);
    return at.node.attributes.flag("implicit") && x.dtype() == DType::Float32 ? x : convert(x, dtype);
  }

  Value compute(const Rewriting& at) const {
    const Node& node = at.node;
    if (node.op == Op::Cast) return recast(at);
    if (node.op == Op::Take && at.operands[0].op() == Op::Constant && at.operands[0].rank() >= 2)
      return at.graph.add(node.op, {wide(at.operands[0], Use::Weights), at.operands[1]}, node.attributes);
    const bool stays_narrow = at.operands.empty() || has_trait(node.op, Trait::MixedTypes) ||
                              (only_moves(node) && node.op != Op::Concat && is_half(operand(at, 0).dtype()));
    std::vector<Value> operands;
    for (size_t i = 0; i < at.operands.size(); ++i) {
      if (stays_narrow) {
        operands.push_back(as_it_was(at, i));
      } else {
        operands.push_back(wide(is_discontinuous(node.op) ? as_it_was(at, i) : operand(at, i), use_of(at, i)));
      }
    }
    const bool rounds = multiplies(node.op) && is_half(node.type.dtype);
    return at.graph.add(
        node.op, operands,
        rounds ? with_products(node.attributes, info(format_of(node.type.dtype)).activations) : node.attributes);
  }

  const Graph& graph_;
  std::vector<bool> is_root_;
  /// For all its readers.
  std::vector<bool> is_rounded_;
  /// What other readers take in place of a root's rounded value.
  std::unordered_map<NodeId, Value> unrounded_;
};

}  // namespace

Graph widen_halves(const Graph& graph) {
  const auto has_halves = [&](const Node& node) {
    const auto is_half_at = [&](NodeId id) { return is_half(graph[id].type.dtype); };
    return node.op != Op::Dequantize && !node.operands.empty() &&
           (is_half(node.type.dtype) || std::ranges::any_of(node.operands, is_half_at));
  };
  if (std::ranges::none_of(graph.nodes(), has_halves)) return graph;
  Graph result = rewrite(graph, Widener(graph));
  // These declined while the values were 16 bits.
  const auto hoist = [](const Graph& from) { return hoist_over_views(from, false); };
  for (const auto pass :
       {merge_duplicates, fold_constants, simplify, +hoist, fold_constants, fold_scales, fold_constants})
    result = remove_dead_nodes(pass(remove_dead_nodes(result)));
  return result;
}

}  // namespace kiln
