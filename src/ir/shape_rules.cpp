#include "ir/shape_rules.h"

#include <algorithm>

namespace kiln {

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    Dim& size = result[result.size() - shorter.size() + i];
    if (shorter[i] == 1) continue;
    rules::expect(size == 1 || may_equal(size, shorter[i]), "{} and {} do not broadcast", a, b);
    if (size == 1 || shorter[i].is_constant()) size = shorter[i];
  }
  return result;
}

namespace rules {
namespace {

Shape broadcast_operands(const Signature& node) {
  Shape shape = node[0].shape;
  for (const Type* operand : node.operands.subspan(1)) shape = broadcast_shapes(shape, operand->shape);
  return shape;
}

void expect_distinct_axes(const Sizes& axes, int rank) {
  for (int64_t axis : axes) {
    expect(axis >= 0 && axis < rank && std::ranges::count(axes, axis) == 1, "{} are not distinct axes", axes);
  }
}

void expect_slice_fits(const Signature& node, const Dim& size) {
  const Dim& start = node.attributes.dim("start");
  const int64_t step = node.attributes.integer("step");
  const Dim& extent = node[0].shape[axis_of(node)];
  expect(step >= 1 && step <= kMaxElements, "the step is {}", step);
  expect(!start.is_real() && may_be_at_most(0, start) && may_be_at_most(start, extent) &&
             may_be_at_most(start + (size - 1) * step + 1, extent),
         "{} elements from {} in steps of {} do not fit in {}", size, start, step, extent);
}

Shape with_size(Shape shape, int axis, const Dim& size) {
  shape[axis] = size;
  return shape;
}

}  // namespace

void expect_shape(const Shape& actual, const Shape& expected) {
  expect(std::ranges::equal(actual, expected, may_equal), "expected the shape {}, not {}", expected, actual);
}

DType common_dtype(const Signature& node) {
  for (const Type* operand : node.operands) expect(operand->dtype == node[0].dtype, "the dtypes differ");
  return node[0].dtype;
}

DType common_floating_dtype(const Signature& node) {
  expect(is_floating(node[0].dtype), "it needs floating-point operands");
  return common_dtype(node);
}

int axis_of(const Signature& node) {
  const int64_t axis = node.attributes.integer("axis");
  expect(axis >= 0 && axis < node[0].rank(), "there is no axis {}", axis);
  return static_cast<int>(axis);
}

Type declared(const Signature& node) { return {node.attributes.dtype("dtype"), node.attributes.dims("shape")}; }

Type constant(const Signature& node) {
  const Tensor& value = node.attributes.tensor("value");
  return {value.dtype(), to_shape(value.shape())};
}

Type size(const Signature& node) {
  return {node.attributes.dim("value").is_real() ? DType::Float64 : DType::Int64, {}};
}

Type iota(const Signature& node) { return {DType::Int64, {node.attributes.dim("size")}}; }

Type random(const Signature& node) {
  expect(node[0] == Type{DType::Int64, {2}}, "the generator's state must be int64[2]");
  node.attributes.integer("stream");
  return {DType::Float32, node.attributes.dims("shape")};
}

Type arithmetic(const Signature& node) { return {common_dtype(node), broadcast_operands(node)}; }

Type floating(const Signature& node) { return {common_floating_dtype(node), broadcast_operands(node)}; }

Type bitwise(const Signature& node) {
  expect(!is_floating(node[0].dtype), "it needs integer or boolean operands");
  return arithmetic(node);
}

Type cast(const Signature& node) { return {node.attributes.dtype("dtype"), node[0].shape}; }

Type comparison(const Signature& node) { return {DType::Bool, arithmetic(node).shape}; }

Type where(const Signature& node) {
  expect(node[0].dtype == DType::Bool && node[1].dtype == node[2].dtype, "it needs a mask and two equal dtypes");
  return {node[1].dtype, broadcast_operands(node)};
}

Type same_types(const Signature& node) {
  expect_shape(node[0].shape, node[1].shape);
  return {common_dtype(node), node[1].shape};
}

Type clamp(const Signature& node) {
  expect(node.attributes.real("min") <= node.attributes.real("max"), "the bounds are out of order");
  return floating(node);
}

Type reduction(const Signature& node) {
  Type result = node[0];
  expect_distinct_axes(node.attributes.integers("axes"), result.rank());
  for (int64_t axis : node.attributes.integers("axes")) result.shape[axis] = 1;
  return result;
}

Type selecting_reduction(const Signature& node) {
  Type result = reduction(node);
  for (int64_t axis : node.attributes.integers("axes")) expect(node[0].shape[axis] != 0, "axis {} is empty", axis);
  return result;
}

Type arg_reduction(const Signature& node) {
  expect(node[0].shape[axis_of(node)] != 0, "the axis is empty");
  return {DType::Int64, with_size(node[0].shape, axis_of(node), 1)};
}

Type scan(const Signature& node) {
  axis_of(node);
  return node[0];
}

Type arg_sort(const Signature& node) { return {DType::Int64, scan(node).shape}; }

Type reshape(const Signature& node) {
  const Shape& shape = node.attributes.dims("shape");
  expect(may_equal(product(shape), product(node[0].shape)), "{} has another number of elements", shape);
  return {node[0].dtype, shape};
}

Type permute(const Signature& node) {
  const Sizes& order = node.attributes.integers("order");
  expect(std::ssize(order) == node[0].rank(), "{} does not name every axis", order);
  expect_distinct_axes(order, node[0].rank());
  Type result{node[0].dtype, {}};
  for (int64_t axis : order) result.shape.push_back(node[0].shape[axis]);
  return result;
}

Type broadcast(const Signature& node) {
  const Shape& shape = node.attributes.dims("shape");
  expect_shape(broadcast_shapes(shape, node[0].shape), shape);
  return {node[0].dtype, shape};
}

Type slice(const Signature& node) {
  const Dim& size = node.attributes.dim("size");
  expect_slice_fits(node, size);
  return {node[0].dtype, with_size(node[0].shape, axis_of(node), size)};
}

Type update_slice(const Signature& node) {
  const int axis = axis_of(node);
  expect(node[1].rank() == node[0].rank(), "the ranks differ");
  expect_shape(node[1].shape, with_size(node[0].shape, axis, node[1].shape[axis]));
  expect_slice_fits(node, node[1].shape[axis]);
  return {common_dtype(node), node[0].shape};
}

Type concat(const Signature& node) {
  const int axis = axis_of(node);
  Dim total = 0;
  for (const Type* part : node.operands) {
    expect(part->rank() == node[0].rank(), "the ranks differ");
    expect_shape(part->shape, with_size(node[0].shape, axis, part->shape[axis]));
    total = total + part->shape[axis];
  }
  return {common_dtype(node), with_size(node[0].shape, axis, total)};
}

Type pad(const Signature& node) {
  const Shape& before = node.attributes.dims("before");
  const Shape& after = node.attributes.dims("after");
  Type result{common_dtype(node), node[0].shape};
  expect(node[1].rank() == 0 && before.size() == result.shape.size() && after.size() == before.size(),
         "it needs a scalar, and amounts for every axis");
  for (int axis = 0; axis < result.rank(); ++axis) {
    expect(may_be_at_most(0, before[axis]) && may_be_at_most(0, after[axis]), "an amount is negative");
    result.shape[axis] = before[axis] + result.shape[axis] + after[axis];
  }
  return result;
}

Type check_index(const Signature& node) {
  expect(node[0].dtype == DType::Int64 && !node.attributes.dim("size").is_real(), "indices must be int64");
  node.attributes.text("what");
  return node[0];
}

Type take(const Signature& node) {
  expect(node[1].dtype == DType::Int64 && node[1].rank() == 1, "indices must be one row of int64");
  return {node[0].dtype, with_size(node[0].shape, axis_of(node), node[1].shape[0])};
}

Type put(const Signature& node) {
  expect(node[2].dtype == node[0].dtype, "the dtypes differ");
  expect_shape(node[2].shape, take(node).shape);
  return node[0];
}

Type gather(const Signature& node) {
  const int axis = axis_of(node);
  expect(node[1].dtype == DType::Int64 && node[1].rank() == node[0].rank(), "indices must be int64, of the same rank");
  for (int other = 0; other < node[0].rank(); ++other) {
    expect(other == axis || may_be_at_most(node[1].shape[other], node[0].shape[other]),
           "the indices are longer than the data on axis {}", other);
  }
  return {node[0].dtype, node[1].shape};
}

Type scatter(const Signature& node) {
  expect(node[2].dtype == node[0].dtype, "the dtypes differ");
  expect_shape(node[2].shape, gather(node).shape);
  return node[0];
}

Type scatter_reduce(const Signature& node) {
  const std::string& reduction = node.attributes.text("reduction");
  expect(reduction == "max" || reduction == "min" || reduction == "prod", "the reduction is '{}'", reduction);
  return scatter(node);
}

Type sign_bit(const Signature& node) { return {DType::Bool, floating(node).shape}; }

Type non_max_suppression(const Signature& node) {
  common_floating_dtype(node);
  expect(node[0].rank() == 2 && node[0].shape[1] == 4, "it needs four coordinates for each box");
  node.attributes.real("threshold");
  return {DType::Bool, {node[0].shape[0]}};
}

}  // namespace rules
}  // namespace kiln
