#include <array>

#include "ir/shape_rules.h"
#include "ir/windows.h"

namespace kiln::rules {
namespace {

size_t spatial_rank(const Shape& shape) {
  expect(shape.size() >= 3 && shape.size() <= 5, "it needs a batch, channels and one to three spatial axes");
  return shape.size() - 2;
}

Shape with_spatial(const Dim& first, const Dim& second, const Shape& spatial) {
  Shape shape{first, second};
  shape.insert(shape.end(), spatial.begin(), spatial.end());
  return shape;
}

int64_t groups_of(const Signature& node) {
  const int64_t groups = node.attributes.integer("groups");
  expect(groups >= 1 && groups <= kMaxElements, "groups is {}", groups);
  return groups;
}

Shape convolved(const Signature& node, const Shape& x, const Shape& weights) {
  const Window window = window_of(node.attributes, spatial_rank(x));
  const int64_t groups = groups_of(node);
  expect(weights.size() == x.size() && may_equal(weights[1] * groups, x[1]) &&
             may_equal(floor_divide(weights[0], groups) * groups, weights[0]),
         "weights {} in {} groups do not fit an input of {}", weights, groups, x);
  Shape result{x[0], weights[0]};
  for (size_t axis = 2; axis < x.size(); ++axis)
    result.push_back(window_count(window, axis - 2, x[axis], weights[axis]));
  return result;
}

Shape pooled(const Signature& node, const Shape& x) {
  const size_t rank = spatial_rank(x);
  for (size_t axis = 2; axis < x.size(); ++axis) expect(x[axis] != 0, "a pooled axis is empty");
  const bool adaptive = node.attributes.has("adaptive");
  Shape spatial = node.attributes.dims(adaptive ? "adaptive" : "kernel");
  expect(spatial.size() == rank, "{} is not one size for each spatial axis", spatial);
  if (!adaptive) {
    const Window window = window_of(node.attributes, rank);
    for (size_t axis = 0; axis < rank; ++axis) {
      spatial[axis] = window_count(window, axis, x[axis + 2], spatial[axis], node.attributes.flag("ceil"));
    }
  }
  return with_spatial(x[0], x[1], spatial);
}

Shape leading(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

Shape with_matrix(Shape batch, const Dim& rows, const Dim& columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

}  // namespace

Type matmul(const Signature& node) {
  const Shape& a = node[0].shape;
  const Shape& b = node[1].shape;
  expect(a.size() >= 2 && b.size() >= 2 && may_equal(a.back(), b[b.size() - 2]), "the inner sizes differ");
  return {common_dtype(node), with_matrix(broadcast_shapes(leading(a), leading(b)), a[a.size() - 2], b.back())};
}

Type conv(const Signature& node) {
  return {common_floating_dtype(node), convolved(node, node[0].shape, node[1].shape)};
}

Type conv_transpose(const Signature& node) {
  spatial_rank(node[0].shape);
  spatial_rank(node[1].shape);
  const Shape x = with_spatial(node[0].shape[0], node[1].shape[1] * groups_of(node), node.attributes.dims("size"));
  expect_shape(node[0].shape, convolved(node, x, node[1].shape));
  return {common_floating_dtype(node), x};
}

Type conv_weight_grad(const Signature& node) {
  spatial_rank(node[0].shape);
  spatial_rank(node[1].shape);
  const Shape weights =
      with_spatial(node[1].shape[1], floor_divide(node[0].shape[1], groups_of(node)), node.attributes.dims("kernel"));
  expect_shape(node[1].shape, convolved(node, node[0].shape, weights));
  return {common_floating_dtype(node), weights};
}

Type max_pool(const Signature& node) { return {node[0].dtype, pooled(node, node[0].shape)}; }

Type max_pool_index(const Signature& node) { return {DType::Int64, pooled(node, node[0].shape)}; }

Type max_pool_grad(const Signature& node) {
  expect_shape(node[1].shape, pooled(node, node[0].shape));
  return {common_floating_dtype(node), node[0].shape};
}

Type avg_pool(const Signature& node) { return {common_floating_dtype(node), pooled(node, node[0].shape)}; }

Type avg_pool_grad(const Signature& node) {
  spatial_rank(node[0].shape);
  const Shape x = with_spatial(node[0].shape[0], node[0].shape[1], node.attributes.dims("size"));
  expect_shape(node[0].shape, pooled(node, x));
  return {common_floating_dtype(node), x};
}

Type softmax(const Signature& node) { return {common_floating_dtype(node), scan(node).shape}; }

Type layer_norm(const Signature& node) {
  expect(node[0].rank() >= 1, "it needs an axis");
  expect_shape(node[1].shape, {node[0].shape.back()});
  expect_shape(node[2].shape, {node[0].shape.back()});
  node.attributes.real("epsilon");
  return {common_floating_dtype(node), node[0].shape};
}

Type rms_norm(const Signature& node) {
  expect(node[0].rank() > 0, "it needs an axis");
  expect_shape(node[1].shape, {node[0].shape.back()});
  node.attributes.real("epsilon");
  return {common_floating_dtype(node), node[0].shape};
}

Type normalize(const Signature& node) {
  const Shape& statistics = node[1].shape;
  expect(node[1].rank() == node[0].rank(), "the statistics have another rank");
  expect_shape(broadcast_shapes(node[0].shape, statistics), node[0].shape);
  for (const Type* other : node.operands.subspan(2))
    expect_shape(broadcast_shapes(statistics, other->shape), statistics);
  return {common_floating_dtype(node), node[0].shape};
}

Type attention(const Signature& node) {
  const Shape& query = node[0].shape;
  const Shape& value = node[2].shape;
  expect(query.size() >= 2 && value.size() == query.size(), "the ranks differ");
  const Dim& queries = query[query.size() - 2];
  const Dim& keys = value[value.size() - 2];
  expect_shape(node[1].shape, with_matrix(leading(query), keys, query.back()));
  expect_shape(leading(value), leading(query));
  if (node.operands.size() == 4) {
    const Shape scores = with_matrix(leading(query), queries, keys);
    expect_shape(broadcast_shapes(scores, node[3].shape), scores);
  }
  node.attributes.real("scale");
  return {common_floating_dtype(node), with_matrix(leading(query), queries, value.back())};
}

Type resize(const Signature& node) {
  const std::string& mode = node.attributes.text("mode");
  const Shape& size = node.attributes.dims("size");
  constexpr std::string_view kModes[] = {"nearest", "nearest-exact",    "linear",
                                         "cubic",   "linear-antialias", "cubic-antialias"};
  expect(std::ranges::count(kModes, mode) > 0, "the mode is '{}'", mode);
  expect(size.size() == spatial_rank(node[0].shape) && node.attributes.reals("scales").size() == size.size(),
         "it needs a size and a scale for each spatial axis");
  const DType dtype = mode.starts_with("nearest") ? node[0].dtype : common_floating_dtype(node);
  return {dtype, with_spatial(node[0].shape[0], node[0].shape[1], size)};
}

Type layer_norm_grad(const Signature& node) {
  expect_shape(node[2].shape, node[0].shape);
  common_dtype(node);
  return layer_norm({std::array{&node[0], &node[1], &node[1]}, node.attributes});
}

Type attention_log_sum(const Signature& node) {
  Type result = attention(node);
  result.shape.back() = 1;
  return {result.dtype == DType::Float64 ? DType::Float64 : DType::Float32, result.shape};
}

Type attention_grad(const Signature& node) {
  const int64_t of = node.attributes.integer("of");
  expect(of >= 0 && of < 3, "there is no operand {}", of);
  expect_shape(node.operands.back()->shape,
               attention({node.operands.first(node.operands.size() - 1), node.attributes}).shape);
  return {common_dtype(node), node[of].shape};
}

}  // namespace kiln::rules
