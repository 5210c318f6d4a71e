// Resizing with antialiasing, and of uint8.
#include <algorithm>

#include "import/rules.h"
#include "ir/resize.h"

namespace kiln::aten {
namespace {

std::vector<double> factors_of(const AtenCall& call) {
  if (call.has("scale_factors")) return call.reals("scale_factors");
  return {call.real_or("scales_h", 0), call.real_or("scales_w", 0)};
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
  return {cast(positions, DType::Int64), where(is_first, joined, 0), is_first};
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
  return call.graph().add(Op::Resize, {call.self()},
                          {{"mode", kCubic ? "cubic-antialias" : "linear-antialias"},
                           {"size", call.result_type().shape.without_first(2)},
                           {"scales", factors_of(call)},
                           {"align_corners", flag(call.flag_or("align_corners", false))}});
}

constexpr ImportRule kResamplingRules[] = {
    in_float32("_upsample_bilinear2d_aa _upsample_bilinear2d_aa.vec", resize_with_antialiasing<false>),
    in_float32("_upsample_bicubic2d_aa _upsample_bicubic2d_aa.vec", resize_with_antialiasing<true>),
};

}  // namespace

Value resize_bytes(const AtenCall& call, bool cubic, bool antialias) {
  Value x = cast(call.self(), DType::Int32);
  for (int axis : {3, 2}) {
    AxisResize resize(x.graph(), DType::Float64, call.self().size(axis), call.result_type().shape.at(axis),
                      factors_of(call).at(axis - 2), call.flag_or("align_corners", false), cubic);
    if (resize.size == resize.extent) continue;
    // PyTorch copies an axis whose size stays, whatever the scale.
    resize.scale = where(equal(scalar(x.graph(), DType::Int64, resize.size), resize.extent), 1, resize.scale);
    Filter filter = antialias ? resize.antialiasing_filter() : plain_filter(resize);
    const Value unit = fixed_point_unit(*filter.weights);
    filter.weights = cast(*filter.weights * unit + sign(*filter.weights) * 0.5, DType::Int32);
    const Value divisor = cast(unit, DType::Int32);
    x = minimum(maximum(filtered(x, axis, filter) + divisor / 2, 0) / divisor, 255);
  }
  return cast(x, DType::UInt8);
}

Rules resampling_rules() { return kResamplingRules; }

}  // namespace kiln::aten
