#include <algorithm>

#include "export/litert/litert.h"

namespace kiln::litert {
namespace {

using namespace exporting;

constexpr int kMaxKernelRank = 4;
constexpr int kMaxTransposeRank = 6;

Dim product_between(const Shape& shape, int64_t first, int64_t end) {
  return product(std::span(shape).subspan(first, end - first));
}

// [before, axis, after], less the sides that have no axes.
Value around_axis(Value x, int64_t axis) {
  Shape shape{x.size(axis)};
  if (axis > 0) shape.insert(shape.begin(), product_between(x.shape(), 0, axis));
  if (axis < x.rank() - 1) shape.push_back(product_between(x.shape(), axis + 1, x.rank()));
  return reshape(x, shape);
}

// Applies `step` to the merged form, in which `axis` has the place that it is told.
Value on_axis(Value x, int64_t axis, const std::function<Value(Value, int)>& step) {
  const int place = axis > 0 ? 1 : 0;
  const Value result = step(around_axis(x, axis), place);
  Shape shape = x.shape();
  shape[axis] = result.size(place);
  return reshape(result, shape);
}

Value broadcast_by_axes(Value x, const Shape& shape) {
  x = with_rank(x, shape.size());
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) != 1 || shape[axis] == 1) continue;
    x = on_axis(x, axis, [&](Value merged, int place) {
      Shape wider = merged.shape();
      wider[place] = shape[axis];
      return broadcast(merged, wider);
    });
  }
  return reshape(x, shape);
}

// Neighbouring axes merge where each operand has both or neither.
Value merged_pointwise(const Rewriting& at) {
  const Shape& shape = at.node.type.shape;
  std::vector<Shape> shapes(at.operands.size());
  std::vector<bool> last_pattern;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    std::vector<bool> pattern;
    for (const Value x : at.operands) pattern.push_back(with_rank(x, shape.size()).shape()[axis] != 1);
    for (size_t i = 0; i < shapes.size(); ++i) {
      if (pattern != last_pattern) shapes[i].emplace_back(1);
      if (pattern[i]) shapes[i].back() = shapes[i].back() * shape[axis];
    }
    last_pattern = pattern;
  }
  std::vector<Value> operands;
  for (const Value x : at.operands) {
    const Shape& merged = shapes[operands.size()];
    operands.push_back(merged.size() > kMaxKernelRank ? flatten(broadcast_by_axes(x, shape)) : reshape(x, merged));
  }
  return reshape(at.graph.add(at.node.op, operands, at.node.attributes), shape);
}

// Brings one axis after another to its place.
Value permute_by_axes(Value x, const Sizes& order) {
  Sizes present = axis_range(0, x.rank());
  for (int64_t to = 0; to < x.rank(); ++to) {
    const int64_t from = std::ranges::find(present, order[to]) - present.begin();
    if (from == to) continue;
    Shape shape = x.shape();
    const Value merged = reshape(x, {product_between(shape, 0, to), product_between(shape, to, from), shape[from],
                                     product_between(shape, from + 1, x.rank())});
    std::rotate(shape.begin() + to, shape.begin() + from, shape.begin() + from + 1);
    std::rotate(present.begin() + to, present.begin() + from, present.begin() + from + 1);
    x = reshape(transpose(merged, 1, 2), shape);
  }
  return x;
}

Value pad_by_axes(const Rewriting& at) {
  Value x = at.operands[0];
  for (int axis = 0; axis < x.rank(); ++axis) {
    x = on_axis(x, axis, [&](Value merged, int place) {
      Shape before(merged.rank(), 0);
      Shape after = before;
      before[place] = at.node.attributes.dims("before")[axis];
      after[place] = at.node.attributes.dims("after")[axis];
      return pad(merged, before, after, at.operands[1]);
    });
  }
  return x;
}

Value merged_product(const Rewriting& at) {
  const Shape& shape = at.node.type.shape;
  const auto stacked = [&](Value x) {
    if (x.rank() == 2) return x;
    return reshape(broadcast_by_axes(x, broadcast_factor_shape(x, shape)),
                   {product(shape.without_last(2)), x.size(-2), x.size(-1)});
  };
  const Value left = stacked(at.operands[0]);
  return reshape(matmul(left, stacked(at.operands[1])), shape);
}

std::optional<Value> limit_rank(const Rewriting& at) {
  const Op op = at.node.op;
  const Attributes& attributes = at.node.attributes;
  if (at.node.type.rank() <= (op == Op::Permute ? kMaxTransposeRank : kMaxKernelRank)) return std::nullopt;
  if (at.operands.empty() || op == Op::Reshape || is_control(op)) return std::nullopt;
  if (info(op).kind == OpKind::Pointwise) return merged_pointwise(at);
  Value x = at.operands[0];
  if (op == Op::Permute) return permute_by_axes(x, attributes.integers("order"));
  if (op == Op::Broadcast) return broadcast_by_axes(x, at.node.type.shape);
  if (op == Op::Pad) return pad_by_axes(at);
  if (op == Op::MatMul) return merged_product(at);
  if (attributes.has("axes")) {
    for (const int64_t axis : attributes.integers("axes")) {
      x = on_axis(x, axis, [&](Value merged, int place) { return reduce(op, merged, {place}); });
    }
    return x;
  }
  if (!attributes.has("axis")) return std::nullopt;
  const int64_t axis = attributes.integer("axis");
  return on_axis(x, axis, [&](Value /*merged*/, int place) {
    std::vector<Value> operands;
    for (const Value each : at.operands) operands.push_back(each.rank() == x.rank() ? around_axis(each, axis) : each);
    return at.graph.add(op, operands, attributes.with("axis", int64_t{place}));
  });
}

}  // namespace

Graph limit_ranks(const Graph& graph) { return remove_dead_nodes(rewrite(graph, limit_rank)); }

}  // namespace kiln::litert
