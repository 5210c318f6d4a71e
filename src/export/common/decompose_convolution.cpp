#include "export/common/channels_last.h"
#include "export/common/decompositions.h"
#include "ir/windows.h"

namespace kiln::exporting {
namespace {

Shape joined(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// The flat offsets of a grid of `counts` points that lie `steps` apart on each axis of `extents`.
Value grid_offsets(Graph& graph, const Shape& counts, const Sizes& steps, const Shape& extents) {
  Value offsets = scalar(graph, DType::Int64, 0.0);
  const int rank = static_cast<int>(counts.size());
  for (int axis = 0; axis < rank; ++axis) {
    const Dim step = product(std::span(extents).subspan(axis + 1)) * steps[axis];
    offsets = offsets + spread(iota(graph, counts[axis]) * step, axis, rank);
  }
  return flatten(offsets);
}

// [batch * results, taps, channels]
Value patches_of(Value x, const Window& window, const Shape& kernel, const Shape& results) {
  const Dim batch = x.size(0);
  const Dim channels = x.size(1);
  const Shape shape{batch * product(results), product(kernel), channels};
  x = pad(x, joined({0, 0}, to_shape(window.pad_before)), joined({0, 0}, to_shape(window.pad_after)), 0);
  const Shape extents = x.shape().without_first(2);
  if (product(kernel) == 1) {
    for (int axis = 2; axis < x.rank(); ++axis) x = slice(x, axis, 0, results[axis - 2], window.stride[axis - 2]);
    return reshape(channels_last(x), shape);
  }
  const Value offsets = unsqueeze(grid_offsets(x.graph(), results, window.stride, extents), 1) +
                        grid_offsets(x.graph(), kernel, window.dilation, extents);
  return reshape(take(reshape(channels_last(x), {batch, product(extents), channels}), offsets, 1), shape);
}

// [groups, rows, taps * channels of a group]
Value by_group(Value patches, int64_t groups) {
  const Dim channels = floor_divide(patches.size(2), groups);
  const Value split = reshape(patches, {patches.size(0), patches.size(1), groups, channels});
  return reshape(permute(split, {2, 0, 1, 3}), {groups, patches.size(0), patches.size(1) * channels});
}

// `weights` is [outputs, taps, channels of a group], and the result [rows, outputs].
Value forward_product(Value patches, Value weights, int64_t groups) {
  const Dim depth = weights.size(1) * weights.size(2);
  if (groups == 1) {
    return matmul(reshape(patches, {patches.size(0), depth}), transpose(reshape(weights, {weights.size(0), depth})));
  }
  if (weights.size(0) == groups && weights.size(2) == 1) return sum(patches * permute(weights, {2, 1, 0}), {1});
  const Value grouped = reshape(weights, {groups, floor_divide(weights.size(0), groups), depth});
  return transpose(matmul(by_group(patches, groups), transpose(grouped)), 0, 1);
}

// `gradient` is [rows, outputs], and the result [outputs, taps, channels of a group].
Value weight_product(Value patches, Value gradient, int64_t groups) {
  const Dim rows = gradient.size(0);
  if (groups == 1) return matmul(transpose(gradient), reshape(patches, {rows, patches.size(1) * patches.size(2)}));
  if (gradient.size(1) == groups && patches.size(2) == groups) {
    return transpose(sum(patches * unsqueeze(gradient, 1), {0}));
  }
  const Value grouped = reshape(gradient, {rows, groups, floor_divide(gradient.size(1), groups)});
  return matmul(permute(grouped, {1, 2, 0}), by_group(patches, groups));
}

// Puts `stride - 1` zeros after each element of `axis`.
Value spaced(Value x, int axis, int64_t stride) {
  Shape after(x.rank() + 1, 0);
  after[axis + 1] = stride - 1;
  Shape shape = x.shape();
  shape[axis] = shape[axis] * stride;
  return stride == 1 ? x : reshape(pad(unsqueeze(x, axis + 1), Shape(x.rank() + 1, 0), after, 0), shape);
}

// [a, groups * b, ...] becomes [b, groups * a, ...].
Value swapped_within_groups(Value x, int64_t groups) {
  if (groups == 1) return transpose(x, 0, 1);
  const Dim inner = floor_divide(x.size(1), groups);
  const Shape rest = x.shape().without_first(2);
  return reshape(transpose(reshape(x, {x.size(0), groups, inner, product(rest)}), 0, 2),
                 joined({inner, x.size(0) * groups}, rest));
}

}  // namespace

Value convolution_as_product(const Rewriting& at) {
  const Value x = at.operands[0];
  const Value other = channels_last(at.operands[1]);
  const Window window = window_of(at.node.attributes, x.rank() - 2);
  const int64_t groups = at.node.attributes.integer("groups");
  const Shape& shape = at.node.type.shape;
  const Shape given = at.operands[1].shape().without_first(2);
  const Shape found = shape.without_first(2);
  const Value result = at.node.op == Op::Conv
                           ? forward_product(patches_of(x, window, given, found),
                                             reshape(other, {other.size(0), product(given), other.size(-1)}), groups)
                           : weight_product(patches_of(x, window, found, given),
                                            reshape(other, {other.size(0) * product(given), other.size(-1)}), groups);
  return channels_first(reshape(result, joined(joined({shape[0]}, found), {shape[1]})));
}

Value as_image_layer(const Rewriting& at) {
  Window window = window_of(at.node.attributes, 1);
  for (Sizes* part : {&window.stride, &window.dilation}) part->insert(part->begin(), 1);
  for (Sizes* part : {&window.pad_before, &window.pad_after}) part->insert(part->begin(), 0);
  Attributes attributes = with_window(at.node.attributes, window);
  for (const char* name : {"kernel", "size"}) {
    if (attributes.has(name)) attributes = attributes.with(name, Shape{1, attributes.dims(name)[0]});
  }
  std::vector<Value> operands;
  for (const Value x : at.operands) operands.push_back(unsqueeze(x, 2));
  return squeeze(at.graph.add(at.node.op, operands, attributes), {2});
}

Value transposed_as_convolution(const Rewriting& at) {
  Value x = at.operands[0];
  Value weights = at.operands[1];
  const size_t rank = x.rank() - 2;
  const Window window = window_of(at.node.attributes, rank);
  const int64_t groups = at.node.attributes.integer("groups");
  Window padded{Sizes(rank, 1), window.dilation, Sizes(rank), Sizes(rank)};
  for (int axis = 2; axis < x.rank(); ++axis) {
    const int64_t reach = (weights.size(axis).constant() - 1) * window.dilation[axis - 2];
    const int64_t before = reach - window.pad_before[axis - 2];
    const int64_t after = reach - window.pad_after[axis - 2];
    // The spaced data ends in up to stride - 1 zeros too many, which go with any padding that is negative.
    const Dim extent = at.node.type.shape[axis] + reach - before - after;
    const int64_t skipped = std::max<int64_t>(-before, 0);
    x = slice(spaced(x, axis, window.stride[axis - 2]), axis, skipped, extent - skipped + std::min<int64_t>(after, 0));
    padded.pad_before[axis - 2] = std::max<int64_t>(before, 0);
    padded.pad_after[axis - 2] = std::max<int64_t>(after, 0);
    if (reach > 0) weights = along(Op::Flip, weights, axis);
  }
  weights = transpose(swapped_within_groups(transpose(weights, 0, 1), groups), 0, 1);
  return at.graph.add(Op::Conv, {x, weights}, attributes_of(padded).with("groups", groups));
}

Value weight_gradient_as_convolution(const Rewriting& at) {
  const int64_t groups = at.node.attributes.integer("groups");
  Window window = window_of(at.node.attributes, at.node.type.rank() - 2);
  std::swap(window.stride, window.dilation);
  Value result =
      at.graph.add(Op::Conv, {swapped_within_groups(at.operands[0], groups), transpose(at.operands[1], 0, 1)},
                   attributes_of(window).with("groups", groups));
  for (int axis = 2; axis < result.rank(); ++axis) result = slice(result, axis, 0, at.node.type.shape[axis]);
  return transpose(result, 0, 1);
}

}  // namespace kiln::exporting
