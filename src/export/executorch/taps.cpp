#include <cfloat>
#include <cmath>

#include "export/common/channels_last.h"
#include "export/executorch/lowering.h"
#include "ir/windows.h"

// A window's tap is what one of its positions sees as the window moves: a strided slice of the padded data. Data is
// channels-last here. A stride splits an axis into phases, within which every tap is a plain slice.
namespace kiln::executorch {
namespace {

using exporting::channels_first;
using exporting::channels_last;

struct Axis {
  int index;
  int64_t size;
  int64_t count;
  int64_t kernel;
  int64_t stride;
  int64_t dilation;
  int64_t before;

  int64_t phase_of(int64_t tap) const { return tap * dilation % stride; }
  int64_t start_of(int64_t tap) const { return tap * dilation / stride; }
  int64_t phase_size() const { return count + start_of(kernel - 1); }
  int64_t padded_size() const { return phase_size() * stride; }
};

using Axes = std::vector<Axis>;

// The shapes are channels-first: the data's, the result's and then the kernel's sizes.
Axes axes_of(const Attributes& attributes, const Shape& wide, const Shape& narrow, std::span<const Dim> kernel) {
  const Window window = window_of(attributes, 2);
  Axes axes;
  for (int i = 0; i < 2; ++i) {
    axes.push_back({i + 1, wide[i + 2].constant(), narrow[i + 2].constant(), kernel[i].constant(), window.stride[i],
                    window.dilation[i], window.pad_before[i]});
  }
  return axes;
}

Value as_rows(Value x) { return reshape(x, {x.size(0) * x.size(1) * x.size(2), x.size(3)}); }

Shape with_size(Shape shape, int axis, const Dim& size) {
  shape[axis] = size;
  return shape;
}

// For each of the axes, the elements from `start(axis)` on, `size(axis)` of them, with `fill` for those that x lacks.
Value framed(Value x, const Axes& axes, const auto& start, const auto& size, double fill = 0) {
  Shape before(x.rank(), 0);
  Shape after = before;
  for (const Axis& axis : axes) {
    before[axis.index] = max(-start(axis), 0);
    after[axis.index] = max(start(axis) + size(axis) - x.size(axis.index), 0);
  }
  x = pad(x, before, after, fill);
  for (const Axis& axis : axes) x = slice(x, axis.index, max(start(axis), 0), size(axis));
  return x;
}

Value phase_of(Value x, const Axis& axis, int64_t phase) {
  if (axis.stride == 1) return x;
  Shape shape = with_size(x.shape(), axis.index, axis.stride);
  shape.insert(shape.begin() + axis.index, axis.phase_size());
  return squeeze(slice(reshape(x, shape), axis.index + 1, phase, 1), {axis.index + 1});
}

// Each tap's position on every axis, in row-major order. It is indexed by `Axis::index`.
std::vector<Sizes> positions_of(const Axes& axes) {
  std::vector<Sizes> positions{Sizes(3)};
  for (const Axis& axis : axes) {
    std::vector<Sizes> longer;
    for (Sizes position : positions) {
      for (int64_t& tap = position[axis.index]; tap < axis.kernel; ++tap) longer.push_back(position);
    }
    positions = std::move(longer);
  }
  return positions;
}

std::vector<Value> taps_of(Value x, const Axes& axes, double fill = 0) {
  x = framed(x, axes, [](const Axis& axis) { return -axis.before; }, std::mem_fn(&Axis::padded_size), fill);
  std::vector<Value> taps;
  for (const Sizes& position : positions_of(axes)) {
    Value tap = x;
    for (const Axis& axis : axes) tap = phase_of(tap, axis, axis.phase_of(position[axis.index]));
    for (const Axis& axis : axes) tap = slice(tap, axis.index, axis.start_of(position[axis.index]), axis.count);
    taps.push_back(tap);
  }
  return taps;
}

// `phases` has the sum for each phase that some tap reaches. Those of the axes from `depth` on are woven together.
Value woven(const std::map<Sizes, Value>& phases, const Axes& axes, Sizes phase, size_t depth) {
  if (depth == axes.size()) return phases.contains(phase) ? phases.at(phase) : full_like(phases.begin()->second, 0);
  const Axis& axis = axes[depth];
  if (axis.stride == 1) return woven(phases, axes, phase, depth + 1);
  std::vector<Value> parts;
  for (int64_t& which = phase[axis.index]; which < axis.stride; ++which) {
    parts.push_back(woven(phases, axes, phase, depth + 1));
  }
  const Shape shape = with_size(parts[0].shape(), axis.index, axis.padded_size());
  for (Value& part : parts) part = unsqueeze(part, axis.index + 1);
  return reshape(concat(parts, axis.index + 1), shape);
}

// The gradient of `taps_of`: each tap goes back where it came from, and those that meet are added.
Value sum_of_taps(const std::function<Value(int64_t tap)>& tap_at, const Axes& axes) {
  std::map<Sizes, Value> phases;
  int64_t index = 0;
  for (const Sizes& position : positions_of(axes)) {
    Sizes phase(3);
    for (const Axis& axis : axes) phase[axis.index] = axis.phase_of(position[axis.index]);
    const auto start = [&](const Axis& axis) { return -axis.start_of(position[axis.index]); };
    const Value tap = framed(tap_at(index++), axes, start, std::mem_fn(&Axis::phase_size));
    const auto [entry, is_new] = phases.try_emplace(phase, tap);
    if (!is_new) entry->second = entry->second + tap;
  }
  return framed(woven(phases, axes, Sizes(3), 0), axes, std::mem_fn(&Axis::before), std::mem_fn(&Axis::size));
}

// [rows, taps * channels]. An axis at a time, the pieces to copy are fewer and longer.
Value patches_of(Value x, const Axes& axes) {
  return as_rows(concat(taps_of(concat(taps_of(x, {axes[1]}), 3), {axes[0]}), 3));
}

Value sum_of_patches(Value patches, const Axes& axes) {
  for (const Axis& axis : axes) {
    const int64_t width = patches.size(3).constant() / axis.kernel;
    patches = sum_of_taps([&](int64_t tap) { return slice(patches, 3, tap * width, width); }, {axis});
  }
  return patches;
}

// transpose(a) @ b. XNNPACK does not block the depth of a product, so a deep one goes in pieces that stay in cache.
Value product_over_rows(Value a, Value b) {
  constexpr int64_t kMaxDepth = 1024;
  if (a.size(1).constant() > b.size(1).constant()) return transpose(product_over_rows(b, a));
  const int64_t rows = a.size(0).constant();
  int64_t depth = std::min(rows, kMaxDepth);
  while (rows % depth != 0) --depth;
  if (depth == rows || depth < kMaxDepth / 8) return matmul(transpose(a), b);
  const auto pieces = [&](Value x) { return reshape(x, {rows / depth, depth, x.size(1)}); };
  return squeeze(sum(matmul(transpose(pieces(a)), pieces(b)), {0}), {0});
}

// Everything is channels-last, with the weights as [outputs, rows, columns, inputs of a group].
Value dense(Op op, Value first, Value second, const Axes& axes, const Shape& shape) {
  if (op == Op::ConvWeightGrad) return reshape(product_over_rows(as_rows(second), patches_of(first, axes)), shape);
  const Value weights = reshape(second, {second.size(0), second.size(1) * second.size(2) * second.size(3)});
  if (op == Op::ConvTranspose) return sum_of_patches(matmul(first, weights), axes);
  if (axes[0].kernel * axes[1].kernel > 1) return reshape(matmul(patches_of(first, axes), transpose(weights)), shape);
  return matmul(taps_of(first, axes)[0], transpose(weights));
}

Value depthwise(Op op, Value first, Value second, const Axes& axes, const Shape& shape) {
  const Dim channels = first.size(3);
  const auto weight_of = [&](int64_t tap) {
    return slice(transpose(reshape(second, {channels, axes[0].kernel * axes[1].kernel})), 0, tap, 1);
  };
  if (op == Op::ConvTranspose) return sum_of_taps([&](int64_t tap) { return first * weight_of(tap); }, axes);
  std::vector<Value> taps = taps_of(first, axes);
  if (op == Op::ConvWeightGrad) {
    for (Value& tap : taps) tap = sum(tap * second, {0, 1, 2});
    return reshape(transpose(as_rows(concat(taps, 0))), shape);
  }
  Value total = taps[0] * weight_of(0);
  for (int64_t tap = 1; tap < std::ssize(taps); ++tap) total = total + taps[tap] * weight_of(tap);
  return total;
}

}  // namespace

std::optional<Value> convolution_by_taps(const Rewriting& at) {
  const Op op = at.node.op;
  const Shape& result = at.node.type.shape;
  const Shape& wide = op == Op::ConvTranspose ? result : at.operands[0].shape();
  const Shape& narrow = op == Op::Conv ? result : at.operands[op == Op::ConvTranspose ? 0 : 1].shape();
  const Shape& weights = op == Op::ConvWeightGrad ? result : at.operands[1].shape();
  const int64_t groups = at.node.attributes.integer("groups");
  if (groups > 1 && (wide[1] != groups || narrow[1] != groups)) return std::nullopt;
  const Axes axes = axes_of(at.node.attributes, wide, narrow, std::span(weights).subspan(2));
  const Value first = channels_last(at.operands[0]);
  const Value second = channels_last(at.operands[1]);
  const Shape shape{result[0], result[2], result[3], result[1]};
  return channels_first((groups == 1 ? dense : depthwise)(op, first, second, axes, shape));
}

Value average_gradient_by_taps(const Rewriting& at) {
  const Shape& kernel = at.node.attributes.dims("kernel");
  Value shares = channels_last(at.operands[0]) / product(kernel);
  for (const Axis& axis : axes_of(at.node.attributes, at.node.type.shape, at.operands[0].shape(), kernel)) {
    shares = sum_of_taps([&](int64_t /*tap*/) { return shares; }, {axis});
  }
  return channels_first(shares);
}

// The gradient is offered to each tap in turn, and the first that equals the maximum takes it.
Value maximum_gradient_by_taps(const Rewriting& at) {
  const Attributes& attributes = at.node.attributes;
  const Axes axes = axes_of(attributes, at.node.type.shape, at.operands[1].shape(), attributes.dims("kernel"));
  const auto finite = [](Value x) { return clamp(channels_last(x), -FLT_MAX, FLT_MAX); };
  const Value top = finite(at.graph.add(Op::MaxPool, {at.operands[0]}, attributes));
  const std::vector<Value> taps = taps_of(finite(at.operands[0]), axes, -HUGE_VAL);
  Value rest = channels_last(at.operands[1]);
  const auto share_of = [&](int64_t tap) {
    if (tap + 1 == std::ssize(taps)) return rest;
    const Value offered = std::exchange(rest, rest * above_zero(top - taps[tap]));
    return offered - rest;
  };
  return channels_first(sum_of_taps(share_of, axes));
}

}  // namespace kiln::executorch
