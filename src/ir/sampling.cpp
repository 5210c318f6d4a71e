#include "ir/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/builder.h"

namespace kiln {
namespace {

using rules::expect;

Value floor_of(Value x) { return detach(unary(Op::Floor, x)); }

Value value_at(const Cubic& cubic, Value t) {
  int power = 3;
  while (power > 0 && cubic[power] == 0) --power;
  Value value = scalar(t.graph(), t.dtype(), cubic[power]);
  while (power-- > 0) value = value * t + cubic[power];
  return value;
}

// One tap along every axis, for each image and point.
struct Corner {
  /// Counted over all the images. One beyond an image is the spare pixel after the last.
  Value pixel;
  Value weight;
};

std::vector<Corner> corners_of(Value points, const Shape& spatial, const Attributes& attributes) {
  Graph& graph = points.graph();
  const Dim count = points.size(0) * product(spatial);
  std::vector<Corner> corners{
      {unsqueeze(iota(graph, points.size(0)), 1) * product(spatial), scalar(graph, points.dtype(), 1.0)}};
  Dim stride = 1;
  for (int64_t coordinate = 0; coordinate < std::ssize(spatial); ++coordinate) {
    const Dim& size = spatial[spatial.size() - 1 - coordinate];
    const std::vector<Cubic> taps = tap_weights(attributes, coordinate);
    const Value at = squeeze(slice(points, 2, coordinate, 1), {2});
    const Value base = taps.size() == 1 ? detach(unary(Op::Round, at)) : floor_of(at);
    std::vector<Corner> extended;
    for (int64_t tap = 0; tap < std::ssize(taps); ++tap) {
      const Value place =
          padded_coordinate(base + Dim(tap - (std::ssize(taps) - 1) / 2), scalar(graph, at.dtype(), size),
                            attributes.text("padding"), attributes.flag("align_corners"));
      const Value inside = (place >= 0) & (place < size);
      const Value offset = where(inside, cast(where(inside, place, 0), DType::Int64) * stride, count);
      const Value weight = value_at(taps[tap], at - base);
      for (const Corner& corner : corners) extended.push_back({corner.pixel + offset, corner.weight * weight});
    }
    corners = std::move(extended);
    stride = stride * size;
  }
  for (Corner& corner : corners)
    corner = {minimum(corner.pixel, count), unsqueeze(broadcast(corner.weight, corner.pixel.shape()), 2)};
  return corners;
}

void check_samples(const Signature& node, const Shape& spatial) {
  const std::string& mode = node.attributes.text("mode");
  const std::string& padding = node.attributes.text("padding");
  const Sizes& derivatives = node.attributes.integers("derivatives");
  expect(mode == "nearest" || mode == "linear" || mode == "cubic", "the mode is '{}'", mode);
  expect(padding == "zeros" || padding == "border" || padding == "reflection", "the padding is '{}'", padding);
  expect(!spatial.empty() && spatial.size() <= 3 && node[1].rank() == 3, "it needs points in 1 to 3 dimensions");
  expect(derivatives.size() == spatial.size() && std::ranges::min(derivatives) >= 0, "the derivatives are {}",
         derivatives);
  rules::expect_shape(node[1].shape, {node[0].shape[0], node[1].shape[1], std::ssize(spatial)});
}

// Returns the sizes that the windows add to the leading axes.
Shape checked_windows(const Attributes& attributes, const Shape& size) {
  Shape kernel = attributes.dims("kernel");
  const Shape& count = attributes.dims("count");
  for (const char* name : {"kernel", "count", "stride", "dilation"})
    expect(attributes.dims(name).size() == size.size() && !size.empty(), "'{}' needs an entry for each axis", name);
  for (size_t axis = 0; axis < size.size(); ++axis) {
    const Dim& stride = attributes.dims("stride")[axis];
    const Dim& dilation = attributes.dims("dilation")[axis];
    expect(!stride.is_real() && !dilation.is_real() && may_be_at_most(1, stride) && may_be_at_most(1, dilation) &&
               may_be_at_most((count[axis] - 1) * stride + (kernel[axis] - 1) * dilation + 1, size[axis]),
           "the windows do not fit in {}", size);
  }
  kernel.insert(kernel.end(), count.begin(), count.end());
  return kernel;
}

Shape joined(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Where each tap of each window lies in the flattened axes.
Value window_places(Graph& graph, const Attributes& attributes, const Shape& size) {
  const auto rank = static_cast<int>(size.size());
  Value places = scalar(graph, DType::Int64, 0.0);
  for (int axis = 0; axis < rank; ++axis) {
    const auto steps = [&](std::string_view count, std::string_view step, int along) {
      return spread(iota(graph, attributes.dims(count)[axis]) * attributes.dims(step)[axis], along, 2 * rank);
    };
    places = places * size[axis] + steps("kernel", "dilation", axis) + steps("count", "stride", rank + axis);
  }
  return places;
}

// A signal's frames are whole blocks of it, which are far cheaper to look up than single samples.
Value frames_of(Value x, int64_t size, int64_t hop, const Dim& count) {
  const int64_t block = std::gcd(size, hop);
  const Dim blocks = (count - 1) * (hop / block) + size / block;
  const Shape leading = x.shape().without_last(1);
  const Value rows = reshape(slice(x, -1, 0, blocks * block), joined(leading, {blocks, block}));
  const Value places = unsqueeze(iota(x.graph(), count) * Dim(hop / block), 1) + iota(x.graph(), size / block);
  return transpose(reshape(take(rows, places, -2), joined(leading, {count, size})));
}

}  // namespace

std::vector<Cubic> tap_weights(const Attributes& attributes, size_t coordinate) {
  constexpr double kA = -0.75;  // Keys's kernel
  std::vector<Cubic> taps{{1}};
  if (attributes.text("mode") == "linear") taps = {{1, -1}, {0, 1}};
  if (attributes.text("mode") == "cubic")
    taps = {{0, kA, -2 * kA, kA}, {1, 0, -kA - 3, kA + 2}, {0, -kA, 2 * kA + 3, -kA - 2}, {0, 0, kA, -kA}};
  for (int64_t order = std::min<int64_t>(attributes.integers("derivatives").at(coordinate), 4); order > 0; --order) {
    for (Cubic& tap : taps) tap = {tap[1], 2 * tap[2], 3 * tap[3]};
  }
  return taps;
}

Value padded_coordinate(Value at, Value size, const std::string& padding, bool aligns_corners) {
  if (padding == "zeros") return at;
  if (padding == "reflection") {
    const Value span = aligns_corners ? maximum(size - 1, 1) : size;
    const double edge = aligns_corners ? 0 : -0.5;
    const Value distance = abs(at - edge);
    const Value extra = binary(Op::Rem, distance, span);
    at = where(equal(binary(Op::Rem, floor_of(distance / span), 2), 0), extra, span - extra) + edge;
  }
  // A NaN goes to the first pixel, as `grid_sample` documents.
  return where(at > 0, where(at >= size - 1, size - 1, at), 0);
}

Value sizes_by_coordinate(Graph& graph, DType dtype, const Shape& spatial) {
  std::vector<Value> sizes;
  for (size_t axis = spatial.size(); axis-- > 0;) sizes.push_back(flatten(scalar(graph, dtype, spatial[axis])));
  return concat(sizes, 0);
}

Attributes window_attributes(const Shape& kernel, const Shape& count, const Shape& stride, const Shape& dilation) {
  return {{"kernel", kernel}, {"count", count}, {"stride", stride}, {"dilation", dilation}};
}

SparseProduct SparseProduct::of(std::span<const Value> operands) {
  SparseProduct product{operands[0], operands[1]};
  for (Value operand : operands.subspan(2))
    (is_floating(operand.dtype()) ? product.weights : product.targets) = operand;
  return product;
}

Value SparseProduct::add_node(const Dim& rows, bool largest) const {
  std::vector operands{x, sources};
  if (targets) operands.push_back(*targets);
  if (weights) operands.push_back(*weights);
  return x.graph().add(Op::SparseMatMul, operands, {{"rows", rows}, {"largest", flag(largest)}});
}

// Padding the flat form also stores each row together, whatever the table's own layout.
Value SparseProduct::rows_at(Value table, Value indices) {
  const Value padded = reshape(pad(flatten(table), {table.size(1)}, {0}, 0), {table.size(0) + 1, table.size(1)});
  return take(padded, maximum(indices + 1, 0), 0);
}

Type rules::sample(const Signature& node) {
  check_samples(node, node[0].shape.without_first(2));
  return {common_floating_dtype(node), {node[0].shape[0], node[0].shape[1], node[1].shape[1]}};
}

Type rules::sample_grad(const Signature& node) {
  check_samples(node, node.attributes.dims("size"));
  expect_shape(node[0].shape, {node[0].shape[0], node[0].shape[1], node[1].shape[1]});
  return {common_floating_dtype(node), joined(node[0].shape.without_last(1), node.attributes.dims("size"))};
}

Type rules::unfold(const Signature& node) {
  const Shape leading = node[0].shape.without_last(node.attributes.dims("kernel").size());
  return {node[0].dtype,
          joined(leading, checked_windows(node.attributes, node[0].shape.without_first(leading.size())))};
}

Type rules::fold(const Signature& node) {
  const Shape& size = node.attributes.dims("size");
  const Shape leading = node[0].shape.without_last(2 * size.size());
  expect_shape(node[0].shape, joined(leading, checked_windows(node.attributes, size)));
  return {node[0].dtype, joined(leading, size)};
}

Type rules::sparse_matmul(const Signature& node) {
  const Dim& rows = node.attributes.dim("rows");
  expect(node[0].rank() == 2 && is_floating(node[0].dtype), "it needs a matrix of floats");
  expect(node[1].rank() == 1 ? node.operands.size() > 2 : node[1].rank() == 2 && may_equal(node[1].shape[0], rows),
         "it needs a target for each source, or a row of sources for each row");
  const size_t indices = node[1].rank() == 1 ? 2 : 1;
  expect(node.operands.size() <= indices + 2, "it has too many operands");
  expect(indices == 2 || !node.attributes.flag("largest"), "it needs targets to keep the largest");
  for (size_t i = 1; i < node.operands.size(); ++i) {
    expect(node[i].dtype == (i <= indices ? DType::Int64 : node[0].dtype), "operand {} has the wrong dtype", i);
    expect_shape(node[i].shape, node[1].shape);
  }
  return {node[0].dtype, {rows, node[0].shape[1]}};
}

Value expansions::sample(std::span<const Value> operands, const Attributes& attributes) {
  const Value x = widened(operands[0]);
  const Shape spatial = x.shape().without_first(2);
  // Padding the flat form also stores each pixel's channels together, whatever the image's own layout.
  const Value flat = flatten(transpose(reshape(x, {x.size(0), x.size(1), product(spatial)})));
  const Value pixels = reshape(pad(flat, {0}, {x.size(1)}, 0), {x.size(0) * product(spatial) + 1, x.size(1)});
  std::optional<Value> total;
  for (const Corner& corner : corners_of(widened(operands[1]), spatial, attributes)) {
    const Value part = take(pixels, corner.pixel, 0) * corner.weight;
    total = total ? *total + part : part;
  }
  return cast(transpose(*total), operands[0].dtype());
}

Value expansions::sample_grad(std::span<const Value> operands, const Attributes& attributes) {
  const Value g = transpose(widened(operands[0]));
  const Shape& spatial = attributes.dims("size");
  const Dim count = g.size(0) * product(spatial);
  Value pixels = full(g.graph(), {g.dtype(), {count + 1, g.size(2)}}, 0);
  for (const Corner& corner : corners_of(widened(operands[1]), spatial, attributes))
    pixels = put(pixels, corner.pixel, g * corner.weight, 0, true);
  const Value images = transpose(reshape(slice(pixels, 0, 0, count), {g.size(0), product(spatial), g.size(2)}));
  return cast(reshape(images, joined({g.size(0), g.size(2)}, spatial)), operands[0].dtype());
}

Value expansions::unfold(std::span<const Value> operands, const Attributes& attributes) {
  const Value x = operands[0];
  const Shape& kernel = attributes.dims("kernel");
  const Dim& hop = attributes.dims("stride")[0];
  if (attributes.dims("dilation") == Shape{1} && is_static({kernel[0], hop}))
    return frames_of(x, kernel[0].constant(), hop.constant(), attributes.dims("count")[0]);
  const Shape leading = x.shape().without_last(kernel.size());
  const Shape size = x.shape().without_first(leading.size());
  return take(reshape(x, joined(leading, {product(size)})), window_places(x.graph(), attributes, size), -1);
}

Value expansions::fold(std::span<const Value> operands, const Attributes& attributes) {
  const Value x = operands[0];
  const Shape& size = attributes.dims("size");
  const Shape leading = x.shape().without_last(2 * size.size());
  const Value zeros = full(x.graph(), {x.dtype(), joined(leading, {product(size)})}, 0);
  return reshape(put(zeros, window_places(x.graph(), attributes, size), x, -1, true), joined(leading, size));
}

Value expansions::sparse_matmul(std::span<const Value> operands, const Attributes& attributes) {
  const SparseProduct product = SparseProduct::of(operands);
  const Dim& rows = attributes.dim("rows");
  Value terms = SparseProduct::rows_at(product.x, product.sources);
  if (product.weights) terms = terms * unsqueeze(where(product.sources < 0, 0, *product.weights), -1);
  if (!product.targets) return squeeze(sum(terms, {1}), {1});
  const Type type{terms.dtype(), {rows + 1, terms.size(1)}};
  const Value places = where(product.sources < 0, 0, maximum(*product.targets + 1, 0));
  if (!attributes.flag("largest")) return slice(put(full(terms.graph(), type, 0), places, terms, 0, true), 0, 1, rows);
  const std::vector scattered{full(terms.graph(), type, -HUGE_VAL), broadcast(unsqueeze(places, 1), terms.shape()),
                              terms};
  return slice(terms.graph().add(Op::ScatterReduce, scattered, {{"axis", int64_t{0}}, {"reduction", "max"}}), 0, 1,
               rows);
}

}  // namespace kiln
