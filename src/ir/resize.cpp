#include "ir/resize.h"

#include <cmath>

#include "ir/builder.h"

namespace kiln {
namespace {

// Resizes one axis. Positions are computed in PyTorch's precision, so that they round to the same samples.
class AxisResizer {
 public:
  AxisResizer(Graph& graph, const Type& input, int axis, const Attributes& attributes)
      : graph_(graph),
        extent_(input.shape[axis]),
        size_(attributes.dims("size")[axis - 2]),
        scale_(attributes.reals("scales")[axis - 2]),
        aligned_(attributes.flag("align_corners")),
        precision_(std::max(input.dtype, DType::Float32)),
        by_ratio_(attributes.text("mode") == "nearest" && scale_ != std::floor(scale_)
                      ? nearest_ignores_scale(input.shape, attributes.dims("size"), axis)
                      : 0) {}

  std::vector<Filter> nearest(double offset) const { return {{within((targets() + offset) * spacing())}}; }

  std::vector<Filter> linear() const {
    // PyTorch copies an axis whose size stays, whatever the scale, and so no NaN reaches its neighbour.
    const Value stays = equal(number(size_), extent_);
    const Value source = where(stays, targets(), maximum(sources(), 0));
    const Value below = minimum(unary(Op::Floor, source), extent_ - 1);
    const Value fraction = clamp(source - below, 0, 1);
    return {{within(below), 1 - fraction}, {within(where(stays, below, below + 1)), fraction}};
  }

  std::vector<Filter> cubic() const {
    constexpr double kSharpness = -0.75;
    const auto near = [](Value t) { return cubic_near(t, kSharpness); };
    const auto far = [](Value t) { return cubic_far(t, kSharpness); };
    const Value source = sources();
    const Value below = unary(Op::Floor, source);
    const Value t = source - below;
    return {{within(below - 1), far(t + 1)},
            {within(below), near(t)},
            {within(below + 1), near(1 - t)},
            {within(below + 2), far(2 - t)}};
  }

  std::vector<Filter> antialiased(bool is_cubic) const {
    if (size_ == extent_) return {};
    return {AxisResize(graph_, precision_, extent_, size_, scale_, aligned_, is_cubic).antialiasing_filter()};
  }

 private:
  Value number(const Dim& size) const { return scalar(graph_, precision_, size); }
  Value targets() const { return cast(iota(graph_, size_), precision_); }
  Value sources() const { return aligned_ ? targets() * spacing() : (targets() + 0.5) * spacing() - 0.5; }

  Value spacing() const {
    if (aligned_) return number(extent_ - 1) / max(size_ - 1, 1);
    const Value ratio = number(extent_) / size_;
    if (scale_ <= 0) return ratio;
    const Value given = scalar(graph_, precision_, 1 / scale_);
    return by_ratio_ == 0 ? given : where(number(by_ratio_) > 0, ratio, given);
  }

  Value within(Value positions) const { return minimum(maximum(cast(positions, DType::Int64), 0), extent_ - 1); }

  Graph& graph_;
  Dim extent_;
  Dim size_;
  double scale_;
  bool aligned_;
  DType precision_;
  Dim by_ratio_;
};

std::vector<Filter> edge_filters(Graph& graph, const Dim& size, int axis, const Attributes& attributes) {
  const Dim& before = attributes.dims("before")[axis];
  const Dim& after = attributes.dims("after")[axis];
  if (before == 0 && after == 0) return {};
  const Value at = iota(graph, before + size + after) - before;
  Value source = minimum(maximum(at, 0), size - 1);
  if (attributes.text("mode") == "reflect") source = (size - 1) - abs((size - 1) - abs(at));
  if (attributes.text("mode") == "circular") source = binary(Op::Rem, at + size, size);
  return {{check_index(source, size, false, "padding position")}};
}

// `x` has the filter's axes from `axis` on.
Value weighted(Value x, int axis, const Filter& filter) {
  const auto lined_up = [&](Value table) {
    Shape shape = table.shape();
    shape.resize(x.rank() - axis, 1);
    shape.insert(shape.begin(), axis, 1);
    return reshape(table, shape);
  };
  if (filter.inside) x = where(lined_up(*filter.inside), x, 0);
  return filter.weights ? x * lined_up(*filter.weights) : x;
}

Value resampled(Op op, Value input, const Attributes& attributes) {
  const bool blends = op == Op::Resize && !attributes.text("mode").starts_with("nearest");
  Value x = blends ? widened(input) : input;
  for (int axis = x.rank(); axis-- > 0;) {
    std::optional<Value> total;
    for (const Filter& filter : filters_of(x.graph(), op, input.type(), axis, attributes))
      total = total ? *total + filtered(x, axis, filter) : filtered(x, axis, filter);
    x = total.value_or(x);
  }
  return cast(x, input.dtype());
}

Value resampled_back(Op op, Value incoming, const Attributes& attributes) {
  const Type input{incoming.dtype(), attributes.dims("input")};
  Value g = widened(incoming);
  for (int axis = 0; axis < g.rank(); ++axis) {
    const std::vector<Filter> filters = filters_of(g.graph(), op, input, axis, attributes);
    if (filters.empty()) continue;
    Type type = g.type();
    type.shape[axis] = input.shape[axis];
    Value total = full(g.graph(), type, 0);
    for (const Filter& filter : filters) {
      const Value parts = weighted(filter.positions.rank() == 1 ? g : unsqueeze(g, axis + 1), axis, filter);
      total = put(total, filter.positions, parts, axis, true);
    }
    g = total;
  }
  return cast(g, incoming.dtype());
}

Type gradient_of(rules::Rule& forward, const Signature& node) {
  Type input{rules::common_floating_dtype(node), node.attributes.dims("input")};
  const Type* operand = &input;
  rules::expect_shape(node[0].shape, forward({{&operand, 1}, node.attributes}).shape);
  return input;
}

}  // namespace

Dim nearest_ignores_scale(const Shape& input, const Shape& size, int axis) {
  constexpr int64_t kLargestSmall = 128;
  if (size.size() != 2) return 0;
  const auto is_times = [&](int64_t factor) {
    return Dim::apply(Dim::Function::Equal, size[axis - 2], input[axis] * factor);
  };
  return min(is_less(size[0] + size[1], kLargestSmall + 1), max(is_times(1), is_times(2)));
}

Value cubic_near(Value t, double sharpness) { return ((sharpness + 2) * t - (sharpness + 3)) * t * t + 1; }

Value cubic_far(Value t, double sharpness) {
  return ((sharpness * t - 5 * sharpness) * t + 8 * sharpness) * t - 4 * sharpness;
}

AxisResize::AxisResize(Graph& graph, DType precision, const Dim& extent, const Dim& size, double factor, bool aligned,
                       bool cubic)
    : extent(extent), size(size), aligned(aligned), cubic(cubic) {
  const auto number = [&](const Dim& value) { return scalar(graph, precision, value); };
  scale = factor > 0 ? scalar(graph, precision, 1 / factor) : number(extent) / size;
  if (aligned) scale = where(number(size) > 1, number(extent - 1) / max(size - 1, 1), 0);
}

Value AxisResize::counting(const Dim& count) const { return cast(iota(scale.graph(), count), scale.dtype()); }

Value AxisResize::weight_at(Value distance, double sharpness) const {
  return cubic ? where(distance < 1, cubic_near(distance, sharpness), cubic_far(distance, sharpness)) : 1 - distance;
}

Filter AxisResize::antialiasing_filter() const {
  const Value stretch = maximum(scale, 1);
  const Dim steps = aligned ? max(size - 1, 1) : size;
  const Dim taps = 2 * radius() * max(ceil_divide(extent, steps), 1) + 1;
  const Value centre = unsqueeze((counting(size) + 0.5) * scale, 1);
  const Value positions = maximum(unary(Op::Floor, centre - stretch * Dim(radius()) + 0.5), 0) + counting(taps);
  const Value distance = abs((positions - centre + 0.5) / stretch);
  // PyTorch's window may end in a tap of no weight, which still passes a NaN on.
  const Value inside = positions < minimum(unary(Op::Floor, centre + stretch * Dim(radius()) + 0.5), extent);
  const Value weights = where(inside & (distance < Dim(radius())), weight_at(distance, -0.5), 0);
  const Value total = sum(weights, {1});
  return {cast(minimum(positions, extent - 1), DType::Int64), weights / where(equal(total, 0), 1, total), inside};
}

Value filtered(Value x, int axis, const Filter& filter) {
  const Value parts = weighted(take(x, filter.positions, axis), axis, filter);
  return filter.positions.rank() == 1 ? parts : squeeze(sum(parts, {axis + 1}), {axis + 1});
}

std::vector<Filter> filters_of(Graph& graph, Op op, const Type& input, int axis, const Attributes& attributes) {
  if (op == Op::EdgePad || op == Op::EdgePadGrad) return edge_filters(graph, input.shape[axis], axis, attributes);
  if (axis < 2) return {};
  const std::string& mode = attributes.text("mode");
  const AxisResizer resizer(graph, input, axis, attributes);
  if (mode.starts_with("nearest")) return resizer.nearest(mode == "nearest" ? 0 : 0.5);
  if (mode.ends_with("-antialias")) return resizer.antialiased(mode.starts_with("cubic"));
  return mode == "linear" ? resizer.linear() : resizer.cubic();
}

Type rules::resize_grad(const Signature& node) { return gradient_of(resize, node); }

Type rules::edge_pad(const Signature& node) {
  const std::string& mode = node.attributes.text("mode");
  const Shape& before = node.attributes.dims("before");
  const Shape& after = node.attributes.dims("after");
  expect(mode == "reflect" || mode == "replicate" || mode == "circular", "the mode is '{}'", mode);
  Type result = node[0];
  expect(before.size() == result.shape.size() && after.size() == before.size(), "it needs amounts for every axis");
  for (int axis = 0; axis < result.rank(); ++axis) result.shape[axis] = before[axis] + result.shape[axis] + after[axis];
  return result;
}

Type rules::edge_pad_grad(const Signature& node) { return gradient_of(edge_pad, node); }

Value expansions::resize(std::span<const Value> operands, const Attributes& attributes) {
  return resampled(Op::Resize, operands[0], attributes);
}

Value expansions::resize_grad(std::span<const Value> operands, const Attributes& attributes) {
  return resampled_back(Op::Resize, operands[0], attributes);
}

Value expansions::edge_pad(std::span<const Value> operands, const Attributes& attributes) {
  return resampled(Op::EdgePad, operands[0], attributes);
}

Value expansions::edge_pad_grad(std::span<const Value> operands, const Attributes& attributes) {
  return resampled_back(Op::EdgePad, operands[0], attributes);
}

}  // namespace kiln
