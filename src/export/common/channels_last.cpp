#include "export/common/channels_last.h"

#include <algorithm>

#include "passes/passes.h"

namespace kiln::exporting {
namespace {

bool is_loose_permutation(Value x) { return x.op() == Op::Permute && !is_legal(x.node()) && !is_constant_view(x); }
bool is_fixed_permutation(Value x) { return x.op() == Op::Permute && is_legal(x.node()); }
bool is_image_layer(Op op) {
  return op == Op::Conv || op == Op::ConvTranspose || op == Op::MaxPool || op == Op::AvgPool || op == Op::Resize;
}
const Sizes& order_of(Value permutation) { return permutation.attributes().integers("order"); }

template <class List>
List reordered(const List& items, const Sizes& order) {
  List result;
  for (const int64_t axis : order) result.push_back(items[axis]);
  return result;
}

// A permutation that joins the one before it, and goes under a broadcast.
Value moved(Value x, const Sizes& order) {
  if (x.op() == Op::Permute && !is_legal(x.node())) return permute(x.operand(0), reordered(order_of(x), order));
  if (x.op() != Op::Broadcast) return permute(x, order);
  return broadcast(moved(with_rank(x.operand(0), order.size()), order), reordered(x.shape(), order));
}

// The node on the axes that lie under `leader`.
Value under(const Rewriting& at, Value leader) {
  const Sizes order = order_of(leader);
  const Sizes inverse = inverse_order(order);
  std::vector<Value> operands;
  for (const Value x : at.operands) {
    const bool stays = x.rank() == 0 || (at.node.op == Op::Take && !operands.empty());
    operands.push_back(stays ? x : moved(with_rank(x, order.size()), inverse));
  }
  Attributes attributes = at.node.attributes;
  if (attributes.has("axis")) attributes = attributes.with("axis", order[attributes.integer("axis")]);
  if (attributes.has("axes")) {
    Sizes axes = reordered(order, attributes.integers("axes"));
    std::ranges::sort(axes);
    attributes = attributes.with("axes", axes);
  }
  for (const char* name : {"before", "after", "shape"}) {
    if (attributes.has(name)) attributes = attributes.with(name, reordered(attributes.dims(name), inverse));
  }
  return permute(at.graph.add(at.node.op, operands, attributes), order);
}

// Axes of a reshape's operand and result that hold the same elements.
struct AxisGroup {
  Sizes from;
  Sizes to;
};

std::optional<std::vector<AxisGroup>> groups_of(const Shape& from, const Shape& to) {
  std::vector<AxisGroup> groups;
  size_t i = 0;
  Dim taken = 1;
  Dim given = 1;
  for (size_t j = 0; j < to.size(); ++j) {
    if (groups.empty() || (taken == given && to[j] != 1)) groups.emplace_back();
    groups.back().to.push_back(static_cast<int64_t>(j));
    given = given * to[j];
    for (; i < from.size() && !divide_exactly(taken, given); ++i) {
      if (from[i] != 1) groups.back().from.push_back(static_cast<int64_t>(i));
      taken = taken * from[i];
    }
  }
  return taken == given && taken == product(from) ? std::optional(groups) : std::nullopt;
}

// Possible when the axes that it merges are neighbours under the permutation too.
std::optional<Value> reshape_under(Value permutation, const Shape& shape) {
  const Value x = permutation.operand(0);
  if (is_only_reshape(permutation)) return reshape(x, shape);
  std::optional<std::vector<AxisGroup>> groups = groups_of(permutation.shape(), shape);
  if (!groups) return std::nullopt;
  for (AxisGroup& group : *groups) {
    group.from = reordered(order_of(permutation), group.from);
    for (size_t i = 1; i < group.from.size(); ++i) {
      const int64_t next = group.from[i - 1] + 1;
      if (group.from[i] < next || product(std::span(x.shape()).subspan(next, group.from[i] - next)) != 1)
        return std::nullopt;
    }
  }
  std::ranges::stable_sort(*groups, {}, &AxisGroup::from);
  Sizes axes;
  for (const AxisGroup& group : *groups) axes.insert(axes.end(), group.to.begin(), group.to.end());
  return permute(reshape(x, reordered(shape, axes)), inverse_order(axes));
}

// A linear layer over flattened features can take them in any order, if its weights are constant.
std::optional<Value> product_under(Value rows, Value weights) {
  if (rows.op() != Op::Reshape || rows.rank() != 2 || weights.rank() != 2 || !is_constant_view(weights))
    return std::nullopt;
  const Value features = rows.operand(0);
  if (!is_loose_permutation(features) || order_of(features)[0] != 0 || features.size(0) != rows.size(0))
    return std::nullopt;
  Shape shape = features.shape();
  shape[0] = weights.size(1);
  const Value columns = permute(reshape(moved(weights, {1, 0}), shape), inverse_order(order_of(features)));
  return matmul(reshape(features.operand(0), rows.shape()), transpose(reshape(columns, {shape[0], rows.size(1)})));
}

Value in_channels_last(const Rewriting& at) {
  const Sizes last = channels_last_order(at.node.type.rank());
  const Sizes first = inverse_order(last);
  std::vector<Value> operands(at.operands.begin(), at.operands.end());
  operands[0] = mark_legal(Op::Permute, std::vector{moved(operands[0], last)}, {{"order", first}});
  const Value layer = at.graph.add(at.node.op, operands, at.node.attributes);
  return permute(mark_legal(Op::Permute, std::vector{layer}, {{"order", last}}), first);
}

// A linear layer's result, with perhaps a bias and a scale.
bool is_linear_result(Value x) {
  const auto is_affine = [](Value y) {
    return (y.op() == Op::Add || y.op() == Op::Mul) && is_constant_view(y.operand(1));
  };
  while (x.op() == Op::Reshape || x.op() == Op::Quantize || x.op() == Op::Dequantize || is_affine(x)) x = x.operand(0);
  return x.op() == Op::MatMul;
}

std::optional<Value> sink(const Rewriting& at, int64_t max_reordered) {
  const Op op = at.node.op;
  if (is_image_layer(op)) return in_channels_last(at);
  if (op == Op::Permute) return moved(at.operands[0], at.node.attributes.integers("order"));
  if (op == Op::MatMul && is_less(max_reordered, product(at.operands[1].shape())) == 0)
    return product_under(at.operands[0], at.operands[1]);
  const bool is_rounding = (op == Op::Quantize || op == Op::Dequantize) &&
                           at.node.type.shape == at.operands[0].shape() &&
                           std::ranges::all_of(at.operands.subspan(1), [](Value x) { return x.rank() == 0; });
  const bool is_pointwise = info(op).kind == OpKind::Pointwise || is_rounding;
  const auto leader = std::ranges::find_if(at.operands, [&](Value x) {
    return is_loose_permutation(x) && (!is_pointwise || x.shape() == at.node.type.shape);
  });
  if (leader == at.operands.end()) return std::nullopt;
  if (op == Op::Reshape) return reshape_under(*leader, at.node.type.shape);
  // A transformer's residual stream takes the order of its layers, or each of their results would be permuted.
  const auto leads_too = [&](Value x) { return x.shape() == at.node.type.shape && is_linear_result(x); };
  if (is_pointwise && !is_only_reshape(*leader) && std::ranges::any_of(at.operands, leads_too)) return std::nullopt;
  const bool takes_any_order = is_pointwise || has_trait(op, Trait::Reduction | Trait::ArgReduction) ||
                               op == Op::CumSum || (has_trait(op, Trait::Movement) && op != Op::Permute) ||
                               op == Op::Take;
  if (!takes_any_order || leader->rank() != at.node.type.rank()) return std::nullopt;
  return under(at, *leader);
}

}  // namespace

Graph sink_permutations(const Graph& graph, int64_t max_reordered) {
  return remove_dead_nodes(
      merge_duplicates(rewrite(graph, [&](const Rewriting& at) { return sink(at, max_reordered); })));
}

std::optional<Value> channels_last_layer(Value x) {
  return is_fixed_permutation(x) ? std::optional(x.operand(0)) : std::nullopt;
}

bool is_inside_layer(Value x) {
  if (is_image_layer(x.op())) return is_fixed_permutation(x.operand(0));
  return is_fixed_permutation(x) && !is_image_layer(x.operand(0).op());
}

bool is_only_reshape(Value permutation) {
  Sizes order = order_of(permutation);
  std::erase_if(order, [&](int64_t axis) { return permutation.operand(0).size(axis) == 1; });
  return std::ranges::is_sorted(order);
}

Sizes channels_last_order(int rank) {
  Sizes order = axis_range(1, rank + 1);
  order.front() = 0;
  order.back() = 1;
  return order;
}

}  // namespace kiln::exporting
