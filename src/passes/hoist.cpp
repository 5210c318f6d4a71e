#include <algorithm>
#include <unordered_set>

#include "ir/builder.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace kiln {
namespace {

constexpr int kMaxEpilogue = 4;
constexpr size_t kMaxViews = 4;

bool suits_an_epilogue(Op op) {
  return op == Op::Add || op == Op::Mul || op == Op::Sigmoid || has_trait(op, Trait::Activation);
}

// The one axis of `shape`, aligned to the right of `rank` axes, that is longer than one; -1 for none.
std::optional<int> only_long_axis(const Shape& shape, int rank) {
  int found = -1;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1) continue;
    if (found >= 0) return std::nullopt;
    found = axis + rank - static_cast<int>(shape.size());
  }
  return found;
}

// A number or a row that broadcasts against `view`, as it broadcasts against the view's operand.
std::optional<Value> row_before(Value view, Value row) {
  const std::optional<int> axis = only_long_axis(row.shape(), view.rank());
  if (!axis) return std::nullopt;
  if (*axis < 0) return reshape(row, {});
  const Value source = view.operand(0);
  if (view.op() == Op::Permute)
    return spread(flatten(row), static_cast<int>(view.attributes().integers("order")[*axis]), source.rank());
  const auto inner = [](Value x, int after) { return product(std::span(x.shape()).subspan(after + 1)); };
  for (int from = 0; from < source.rank(); ++from) {
    if (source.size(from) == view.size(*axis) && inner(source, from) == inner(view, *axis))
      return spread(flatten(row), from, source.rank());
  }
  return std::nullopt;
}

class Hoister {
 public:
  Hoister(const Graph& graph, bool with_addends) : uses_(graph.use_counts()), with_addends_(with_addends) {}

  Value operator()(const Rewriting& at) {
    std::optional<Value> hoisted;
    for (size_t side = 0; !hoisted && suits_an_epilogue(at.node.op) && side < at.operands.size(); ++side)
      hoisted = hoist(at, side);
    const Value result = hoisted ? *hoisted : at.copy();
    if (uses_[at.id] > 1) shared_.insert(result.id());
    return result;
  }

 private:
  bool ends_a_layer(Value x, int steps = kMaxEpilogue) const {
    if (shared_.contains(x.id())) return false;
    const Op op = x.op();
    if (has_trait(op, Trait::Contraction) && op != Op::ConvWeightGrad) return true;
    return steps > 0 && (op == Op::Add || op == Op::Mul) &&
           (ends_a_layer(x.operand(0), steps - 1) || ends_a_layer(x.operand(1), steps - 1));
  }

  // A whole tensor goes back only through views of one kind, which its own strides can usually follow.
  std::optional<Value> before(const std::vector<Value>& views, Value other) const {
    const bool is_whole = other.shape() == views[0].shape() && !only_long_axis(other.shape(), other.rank());
    if (is_whole && (!with_addends_ || std::ranges::count(views, views[0].op(), &Value::op) != std::ssize(views)))
      return std::nullopt;
    for (const Value& view : views) {
      if (!is_whole) {
        const std::optional<Value> row = row_before(view, other);
        if (!row) return std::nullopt;
        other = *row;
      } else if (view.op() == Op::Permute) {
        other = permute(other, inverse_order(view.attributes().integers("order")));
      } else if (view.operand(0).shape().back() == view.shape().back()) {
        other = reshape(other, view.operand(0).shape());
      } else {
        return std::nullopt;
      }
    }
    return other;
  }

  std::optional<Value> hoist(const Rewriting& at, size_t side) const {
    Value x = at.operands[side];
    if (x.type() != at.node.type || x.dtype() != DType::Float32) return std::nullopt;
    std::vector<Value> views;
    for (; (x.op() == Op::Reshape || x.op() == Op::Permute) && !shared_.contains(x.id()); x = x.operand(0)) {
      if (views.size() == kMaxViews) return std::nullopt;
      views.push_back(x);
    }
    if (views.empty() || !ends_a_layer(x)) return std::nullopt;
    std::vector<Value> operands(at.operands.size(), x);
    if (operands.size() == 2) {
      const std::optional<Value> other = before(views, at.operands[1 - side]);
      if (!other) return std::nullopt;
      operands[1 - side] = *other;
    }
    Value result = at.graph.add(at.node.op, operands, at.node.attributes);
    for (size_t i = views.size(); i-- > 0;) result = at.graph.add(views[i].op(), {result}, views[i].attributes());
    return result;
  }

  std::vector<int> uses_;
  bool with_addends_;
  std::unordered_set<NodeId> shared_;
};

}  // namespace

Graph hoist_over_views(const Graph& graph, bool with_addends) { return rewrite(graph, Hoister(graph, with_addends)); }

}  // namespace kiln
