#include "export/common/patterns.h"

#include <algorithm>
#include <set>

#include "export/common/lowering.h"
#include "ir/windows.h"

namespace kiln::exporting {

std::string constant_key(const Tensor& value) {
  constexpr int64_t kMaxComparedBytes = 1024;
  const std::string type = to_text(value.dtype()) + to_text(value.shape());
  if (value.byte_size() > kMaxComparedBytes) return message("{}@{}", type, reinterpret_cast<uintptr_t>(value.bytes()));
  return type + "=" + std::string(value.data<char>(), value.byte_size());
}

Shape with_inferred_size(Shape shape) {
  if (std::ranges::count(shape, false, &Dim::is_constant) == 1 && std::ranges::count(shape, Dim(0)) == 0) {
    *std::ranges::find(shape, false, &Dim::is_constant) = -1;
  }
  return shape;
}

std::optional<Value> as_bias(Value addend, Value x, int axis) {
  const int own_axis = axis - (x.rank() - addend.rank());
  const Dim& size = x.size(axis);
  if (addend.rank() > x.rank() || own_axis < 0 || addend.size(own_axis) != size || product(addend.shape()) != size) {
    return std::nullopt;
  }
  // With one axis that is not of size one, no view can reorder the elements.
  while (addend.op() == Op::Permute ||
         (addend.op() == Op::Reshape && std::ranges::count(addend.operand(0).shape(), size) > 0)) {
    addend = addend.operand(0);
  }
  return flatten(addend);
}

bool swaps_last_axes(Value x) {
  if (x.op() != Op::Permute || is_legal(x.node())) return false;
  Sizes order = x.attributes().integers("order");
  std::swap(order[order.size() - 1], order[order.size() - 2]);
  return std::ranges::is_sorted(order);
}

Dim term_count(Value reduction) {
  Dim count = 1;
  for (const int64_t axis : reduction.attributes().integers("axes")) count = count * reduction.operand(0).size(axis);
  return count;
}

bool is_padded(const Attributes& attributes) {
  const Window window = window_of(attributes, 2);
  return window.pad_before != Sizes{0, 0} || window.pad_after != Sizes{0, 0};
}

bool is_rectified(Value x) {
  std::set<NodeId> seen;
  for (std::vector<NodeId> waiting{x.id()}; !waiting.empty();) {
    const Value value(x.graph(), waiting.back());
    waiting.pop_back();
    if (!seen.insert(value.id()).second) continue;
    const Op op = value.op();
    if (op == Op::Clamp && std::min(value.attributes().real("min"), value.attributes().real("max")) >= 0) continue;
    // A pool that is already lowered has had only zeros and NaN added to it.
    const bool is_lowered_pool =
        op == Op::Add && value.operand(0).op() == Op::MaxPool && is_legal(value.operand(0).node());
    if (!is_lowered_pool && op != Op::Concat && op != Op::MaxPool && info(op).kind != OpKind::View) return false;
    const std::vector<NodeId>& operands = value.node().operands;
    waiting.insert(waiting.end(), operands.begin(), is_lowered_pool ? operands.begin() + 1 : operands.end());
  }
  return true;
}

bool is_guarded(Value x) {
  const double epsilon = x.op() == Op::Add ? uniform_value(x.operand(1)).value_or(0) : 0;
  return epsilon > 0 && epsilon < 0.01;
}

bool trains(const Method& method, const State& state) {
  return method.gradient_count > 0 || std::ranges::any_of(method.graph.state_writes, [&](const auto& write) {
           return state.at(write.first).is_parameter;
         });
}

}  // namespace kiln::exporting
