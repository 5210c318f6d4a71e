// Convolutions and products that have no kernel as they stand, in forms that do.
#include "engine/rewrites/rewrites.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "ir/windows.h"

namespace kiln::engine {
namespace {

// More outputs than this fill a vector of the general kernel.
constexpr int64_t kMostMultiplier = 6;

// One axis as two, the first of which has this size.
Shape split_axis(const Shape& shape, int axis, const Dim& first) {
  Shape result = shape;
  result[axis] = floor_divide(shape[axis], first);
  result.insert(result.begin() + axis, first);
  return result;
}

std::optional<Value> as_depthwise(const Rewriting& at) {
  const Node& node = at.node;
  if (!has_trait(node.op, Trait::Convolution) || node.type.dtype != DType::Float32) return std::nullopt;
  const Shape& weights = node.op == Op::ConvWeightGrad ? node.type.shape : at.operands[1].shape();
  const int64_t groups = node.attributes.integer("groups");
  if (groups == 1 || weights[1] != 1 || !weights[0].is_constant() || at.operands[0].op() == Op::Dequantize)
    return std::nullopt;
  const int64_t channels = weights[0].constant();
  if (channels <= groups || channels > kMostMultiplier * groups) return std::nullopt;
  const Attributes attributes = node.attributes.with("groups", channels);
  if (node.op == Op::ConvTranspose) {
    const Value parts = at.graph.add(node.op, at.operands, attributes);
    return squeeze(sum(reshape(parts, split_axis(parts.shape(), 1, groups)), {2}), {2});
  }
  Shape wide = at.operands[0].shape();
  wide[1] = channels;
  const Value repeated = reshape(broadcast(unsqueeze(at.operands[0], 2), split_axis(wide, 1, groups)), wide);
  return at.graph.add(node.op, {repeated, at.operands[1]}, attributes);
}

Attributes without_padding(const Attributes& attributes, Window window) {
  window.pad_before = window.pad_after = Sizes(window.stride.size(), 0);
  Attributes result = attributes_of(window).with("groups", attributes.integer("groups"));
  return attributes.has("kernel") ? result.with("kernel", attributes.dims("kernel")) : result;
}

// A plain convolution, by the weights turned round, of the input with zeros between its elements.
Value as_plain_convolution(const Rewriting& at) {
  Value x = at.operands[0];
  Value weights = at.operands[1];
  Window window = window_of(at.node.attributes, x.rank() - 2);
  for (int axis = 2; axis < x.rank(); ++axis) {
    const size_t i = axis - 2;
    const Dim margin = (weights.size(axis) - 1) * window.dilation[i];
    const Dim length = at.node.type.shape[axis] + margin;
    Type canvas = x.type();
    canvas.shape[axis] = length + window.pad_before[i] + window.pad_after[i];
    x = slice(update_slice(full(at.graph, canvas, 0), x, axis, margin, window.stride[i]), axis, window.pad_before[i],
              length);
    weights = along(Op::Flip, weights, axis);
    window.stride[i] = 1;
  }
  const int64_t groups = at.node.attributes.integer("groups");
  Shape turned = weights.shape();
  turned[0] = at.node.type.shape[1];
  turned[1] = floor_divide(weights.size(0), groups);
  weights = reshape(transpose(reshape(weights, split_axis(weights.shape(), 0, groups)), 1, 2), turned);
  return at.graph.add(Op::Conv, {x, weights}, without_padding(at.node.attributes, window));
}

std::optional<Value> legalize(const Rewriting& at) {
  const Node& node = at.node;
  const DType dtype = node.type.dtype;
  if (node.op == Op::MatMul && !is_floating(dtype) && dtype != DType::Int64)
    return cast(matmul(cast(at.operands[0], DType::Int64), cast(at.operands[1], DType::Int64)), dtype);
  if (!has_trait(node.op, Trait::Convolution) || dtype != DType::Float64) return std::nullopt;
  if (node.op == Op::ConvTranspose) return as_plain_convolution(at);
  const Window window = window_of(node.attributes, node.type.rank() - 2);
  const auto on_every_axis = [](const Sizes& amounts) {
    Shape shape(2, 0);
    shape.insert(shape.end(), amounts.begin(), amounts.end());
    return shape;
  };
  const Value padded = pad(at.operands[0], on_every_axis(window.pad_before), on_every_axis(window.pad_after), 0);
  return at.graph.add(node.op, {padded, at.operands[1]}, without_padding(node.attributes, window));
}

}  // namespace

Graph split_depth_multipliers(const Graph& graph) { return rewrite(graph, as_depthwise); }

Graph legalize_wide_products(const Graph& graph) { return rewrite(graph, legalize); }

}  // namespace kiln::engine
