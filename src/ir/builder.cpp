#include "ir/builder.h"

#include <algorithm>
#include <numeric>

#include "core/elements.h"
#include "core/number_format.h"

namespace kiln {
namespace {

Attributes on_axis(Value x, int64_t axis) { return {{"axis", int64_t{x.axis(axis)}}}; }

}  // namespace

Value constant(Graph& graph, Tensor value) { return graph.add(Op::Constant, {}, {{"value", std::move(value)}}); }

Value scalar(Graph& graph, DType dtype, double value) { return constant(graph, tensor_of<double>(dtype, {}, {value})); }

Value scalar(Graph& graph, DType dtype, const Dim& value) {
  if (value.is_constant()) return constant(graph, tensor_of<int64_t>(dtype, {}, {value.constant()}));
  return cast(graph.add(Op::Size, {}, {{"value", value}}), dtype);
}

Value full(Graph& graph, const Type& type, double value) {
  return broadcast(scalar(graph, type.dtype, value), type.shape);
}

Value iota(Graph& graph, const Dim& size) { return graph.add(Op::Iota, {}, {{"size", size}}); }

std::optional<double> uniform_value(Value x) {
  while (info(x.op()).kind == OpKind::View) x = x.operand(0);
  if (x.op() != Op::Constant || x.attributes().tensor("value").size() != 1) return std::nullopt;
  return elements_of<double>(x.attributes().tensor("value"))[0];
}

Value Operand::beside(const Operand& other) const {
  if (value() != nullptr) return *value();
  const Value model = std::get<Value>(other.content_);
  if (const auto* size = std::get_if<Dim>(&content_)) return scalar(model.graph(), model.dtype(), *size);
  return scalar(model.graph(), model.dtype(), std::get<double>(content_));
}

Value binary(Op op, const Operand& a, const Operand& b) {
  const Value left = a.beside(b);
  return left.graph().add(op, {left, b.beside(a)});
}

Value convert(Value x, DType dtype) {
  return x.dtype() == dtype ? x : x.graph().add(Op::Cast, {x}, {{"dtype", dtype}});
}

Value cast(Value x, DType dtype) {
  if (x.dtype() != DType::Float32 || !is_half(dtype)) return convert(x, dtype);
  return x.graph().add(Op::Cast, {x}, {{"dtype", dtype}, {"implicit", flag(true)}});
}

Value where(Value mask, const Operand& a, const Operand& b) {
  return mask.graph().add(Op::Where, {mask, a.beside(b), b.beside(a)});
}

Value clamp(Value x, double min, double max) { return x.graph().add(Op::Clamp, {x}, {{"min", min}, {"max", max}}); }

Value sign(Value x) { return cast(x > 0, x.dtype()) - cast(x < 0, x.dtype()); }

Value reduce(Op op, Value x, Sizes axes) {
  for (int64_t& axis : axes) axis = x.axis(axis);
  std::erase_if(axes, [&](int64_t axis) { return x.size(axis) == 1; });
  std::ranges::sort(axes);
  return axes.empty() ? x : x.graph().add(op, {x}, {{"axes", std::move(axes)}});
}

Value mean(Value x, const Sizes& axes) {
  Dim count = 1;
  for (int64_t axis : axes) count = count * x.size(axis);
  // A half-precision sum would overflow long before its mean does.
  const DType wide = std::max(x.dtype(), DType::Float32);
  return count == 1 ? x : cast(sum(cast(x, wide), axes) / count, x.dtype());
}

Value sum_to(Value x, const Shape& shape) {
  const int added = x.rank() - static_cast<int>(shape.size());
  Sizes axes;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis < added || shape[axis - added] == 1) axes.push_back(axis);
  }
  return reshape(sum(x, axes), shape);
}

Value along(Op op, Value x, int64_t axis, const Attributes& attributes) {
  return x.graph().add(op, {x}, attributes.with("axis", int64_t{x.axis(axis)}));
}

Sizes axis_range(int64_t first, int64_t end) {
  Sizes axes(std::max<int64_t>(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Value reshape(Value x, const Shape& shape) {
  return x.shape() == shape ? x : x.graph().add(Op::Reshape, {x}, {{"shape", shape}});
}

Value unsqueeze(Value x, int64_t axis) {
  require<ShapeError>(axis >= -x.rank() - 1 && axis <= x.rank(), "cannot add axis {} to {}", axis, x.type());
  Shape shape = x.shape();
  shape.insert(shape.begin() + (axis < 0 ? axis + x.rank() + 1 : axis), 1);
  return reshape(x, shape);
}

Value squeeze(Value x, const Sizes& axes) {
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::none_of(axes, [&](int64_t dropped) { return x.axis(dropped) == axis; }))
      shape.push_back(x.size(axis));
  }
  return reshape(x, shape);
}

Value spread(Value row, int axis, int rank) {
  Shape shape(rank, 1);
  shape.at(axis) = product(row.shape());
  return reshape(row, shape);
}

Value permute(Value x, Sizes order) {
  for (int64_t& axis : order) axis = x.axis(axis);
  return order == axis_range(0, x.rank()) ? x : x.graph().add(Op::Permute, {x}, {{"order", std::move(order)}});
}

Value transpose(Value x, int64_t a, int64_t b) {
  Sizes order = axis_range(0, x.rank());
  std::swap(order[x.axis(a)], order[x.axis(b)]);
  return permute(x, order);
}

Sizes inverse_order(const Sizes& order) {
  Sizes inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return inverse;
}

Value broadcast(Value x, const Shape& shape) {
  return x.shape() == shape ? x : x.graph().add(Op::Broadcast, {x}, {{"shape", shape}});
}

Value slice(Value x, int64_t axis, const Dim& start, const Dim& size, int64_t step) {
  if (start == 0 && step == 1 && size == x.size(axis)) return x;
  return x.graph().add(Op::Slice, {x}, on_axis(x, axis).with("start", start).with("size", size).with("step", step));
}

Value update_slice(Value x, Value values, int64_t axis, const Dim& start, int64_t step) {
  return x.graph().add(Op::UpdateSlice, {x, values}, on_axis(x, axis).with("start", start).with("step", step));
}

Value concat(const std::vector<Value>& parts, int64_t axis) {
  require<ShapeError>(!parts.empty(), "there is nothing to concatenate");
  return parts.size() == 1 ? parts[0] : parts[0].graph().add(Op::Concat, parts, on_axis(parts[0], axis));
}

Value pad(Value x, const Shape& before, const Shape& after, const Operand& value) {
  if (before == Shape(x.rank(), 0) && after == before) return x;
  return x.graph().add(Op::Pad, {x, value.beside(x)}, {{"before", before}, {"after", after}});
}

Value check_index(Value indices, const Dim& size, bool wraps, const std::string& what) {
  return indices.graph().add(Op::CheckIndex, {cast(indices, DType::Int64)},
                             {{"size", size}, {"wraps", flag(wraps)}, {"what", what}});
}

Value refuse_where(Value mask, const std::string& complaint) {
  return mask.graph().add(Op::CheckIndex, {cast(mask, DType::Int64)},
                          {{"size", Dim(1)}, {"what", complaint}, {"verbatim", flag(true)}});
}

Value take(Value x, Value indices, int64_t axis) {
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + x.axis(axis)), indices.shape().begin(), indices.shape().end());
  return reshape(x.graph().add(Op::Take, {x, flatten(indices)}, on_axis(x, axis)), shape);
}

Value put(Value x, Value indices, Value slices, int64_t axis, bool accumulate) {
  Shape shape = x.shape();
  shape[x.axis(axis)] = product(indices.shape());
  return x.graph().add(Op::Put, {x, flatten(indices), reshape(slices, shape)},
                       on_axis(x, axis).with("accumulate", flag(accumulate)));
}

Value gather(Value x, Value indices, int64_t axis) { return x.graph().add(Op::Gather, {x, indices}, on_axis(x, axis)); }

Value scatter(Value x, Value indices, Value values, int64_t axis, bool accumulate) {
  return x.graph().add(Op::Scatter, {x, indices, values}, on_axis(x, axis).with("accumulate", flag(accumulate)));
}

}  // namespace kiln
