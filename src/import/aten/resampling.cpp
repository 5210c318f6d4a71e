// Resizing by a table of filter taps for each axis: with antialiasing, and of uint8.
#include <algorithm>

#include "import/rules.h"
#include "ir/expansions.h"

namespace kiln::aten {
namespace {

// Each part is [result pixels, taps].
struct Filter {
  Value positions;
  Value weights;
  Value inside;
};

struct AxisResize {
  Dim extent;
  Dim size;
  bool aligned;
  bool cubic;
  /// Source pixels for each result pixel.
  Value scale;

  Value counting(const Dim& count) const { return cast(iota(scale.graph(), count), scale.dtype()); }
  int64_t radius() const { return cubic ? 2 : 1; }

  Value weight_at(Value distance, double sharpness) const {
    return cubic ? where(distance < 1, cubic_near(distance, sharpness), cubic_far(distance, sharpness)) : 1 - distance;
  }
};

AxisResize resize_of(const AtenCall& call, int axis, bool cubic, DType dtype) {
  std::vector<double> factors{call.real_or("scales_h", 0), call.real_or("scales_w", 0)};
  if (call.has("scale_factors")) factors = call.reals("scale_factors");
  const double factor = factors.at(axis - 2);
  const bool aligned = call.flag_or("align_corners", false);
  const Dim extent = call.self().size(axis);
  const Dim size = call.result_type().shape.at(axis);
  const auto number = [&](const Dim& value) { return scalar(call.graph(), dtype, value); };
  Value scale = factor > 0 ? scalar(call.graph(), dtype, 1 / factor) : number(extent) / size;
  if (aligned) scale = where(number(size) > 1, number(extent - 1) / max(size - 1, 1), 0);
  return {extent, size, aligned, cubic, scale};
}

// When shrinking, the filter widens to cover every source pixel.
Filter antialiasing_filter(const AxisResize& resize) {
  const Value stretch = maximum(resize.scale, 1);
  const Dim steps = resize.aligned ? max(resize.size - 1, 1) : resize.size;
  const Dim taps = 2 * resize.radius() * max(ceil_divide(resize.extent, steps), 1) + 1;
  const Value centre = unsqueeze((resize.counting(resize.size) + 0.5) * resize.scale, 1);
  const Value positions =
      maximum(unary(Op::Floor, centre - stretch * Dim(resize.radius()) + 0.5), 0) + resize.counting(taps);
  const Value distance = abs((positions - centre + 0.5) / stretch);
  const Value inside = (positions < resize.extent) & (distance < Dim(resize.radius()));
  const Value weights = where(inside, resize.weight_at(distance, -0.5), 0);
  const Value total = sum(weights, {1});
  return {minimum(positions, resize.extent - 1), weights / where(equal(total, 0), 1, total), inside};
}

// Taps beyond an edge all read the pixel there, and the first of them takes the weight of all.
Filter plain_filter(const AxisResize& resize) {
  const Value targets = unsqueeze(resize.counting(resize.size), 1);
  Value source = resize.aligned ? targets * resize.scale : (targets + 0.5) * resize.scale - 0.5;
  if (!resize.cubic) source = maximum(source, 0);
  const Value taps = resize.counting(2 * resize.radius());
  const Value unbounded = unary(Op::Floor, source) + (taps - Dim(resize.radius() - 1));
  const Value positions = minimum(maximum(unbounded, 0), resize.extent - 1);
  const Value weights = unsqueeze(resize.weight_at(abs(unbounded - source), -0.75), 1);
  const Value joined =
      squeeze(sum(where(equal(unsqueeze(positions, 2), unsqueeze(positions, 1)), weights, 0), {2}), {2});
  const Value is_first = equal(taps, 0) | ((unbounded > 0) & (unbounded < resize.extent));
  return {positions, where(is_first, joined, 0), is_first};
}

Value filtered(Value x, int axis, const Filter& filter) {
  const auto lined_up = [&](Value table) { return axis == x.rank() - 1 ? table : unsqueeze(table, -1); };
  const Value read = take(x, cast(filter.positions, DType::Int64), axis);
  return squeeze(sum(where(lined_up(filter.inside), read, 0) * lined_up(filter.weights), {axis + 1}), {axis + 1});
}

// The power of two that makes the most of 16 bits for the largest weight.
Value fixed_point_unit(Value weights) {
  constexpr int kMostBits = 22;
  const Value bits = cast(iota(weights.graph(), kMostBits), weights.dtype()) + 1;
  const Value units = unary(Op::Round, binary(Op::Pow, 2, bits));
  const Value largest = flatten(reduce(Op::Max, weights, {0, 1}));
  return reduce(Op::Max, where(largest * units + 0.5 < 0x1p15, units, 1), {0});
}

template <bool kCubic>
Results resize_with_antialiasing(const AtenCall& call) {
  if (call.dtype() == DType::UInt8) return resize_bytes(call, kCubic, true);
  require<UnsupportedError>(is_floating(call.dtype()), "it resizes integers; convert the image to floats first");
  Value x = call.self();
  for (int axis : {3, 2}) {
    const AxisResize resize = resize_of(call, axis, kCubic, x.dtype());
    if (resize.size != resize.extent) x = filtered(x, axis, antialiasing_filter(resize));
  }
  return x;
}

constexpr ImportRule kRules[] = {
    in_float32("_upsample_bilinear2d_aa _upsample_bilinear2d_aa.vec", resize_with_antialiasing<false>),
    in_float32("_upsample_bicubic2d_aa _upsample_bicubic2d_aa.vec", resize_with_antialiasing<true>),
};

}  // namespace

Value resize_bytes(const AtenCall& call, bool cubic, bool antialias) {
  Value x = cast(call.self(), DType::Int32);
  for (int axis : {3, 2}) {
    AxisResize resize = resize_of(call, axis, cubic, DType::Float64);
    if (resize.size == resize.extent) continue;
    // PyTorch copies an axis whose size stays, whatever the scale.
    resize.scale = where(equal(scalar(x.graph(), DType::Int64, resize.size), resize.extent), 1, resize.scale);
    Filter filter = antialias ? antialiasing_filter(resize) : plain_filter(resize);
    const Value unit = fixed_point_unit(filter.weights);
    filter.weights = cast(filter.weights * unit + sign(filter.weights) * 0.5, DType::Int32);
    const Value divisor = cast(unit, DType::Int32);
    x = minimum(maximum(filtered(x, axis, filter) + divisor / 2, 0) / divisor, 255);
  }
  return cast(x, DType::UInt8);
}

Rules resampling_rules() { return kRules; }

}  // namespace kiln::aten
