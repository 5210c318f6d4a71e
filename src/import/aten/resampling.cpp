// Resizing: nearest, linear and cubic, with antialiasing too, and of uint8.
#include <algorithm>
#include <cmath>

#include "import/rules.h"
#include "ir/expansions.h"
#include "ir/resize.h"

namespace kiln::aten {
namespace {

std::vector<double> factors_of(const AtenCall& call) {
  if (call.has("scale_factors")) return call.reals("scale_factors");
  return {call.real_or("scales_h", 0), call.real_or("scales_w", 0)};
}

// Taps beyond an edge all read the pixel there, and the first of them takes the weight of all.
Filter filter_without_antialiasing(const AxisResize& resize) {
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

// Where a fractional scale leaves a size the same or doubles it, PyTorch's kernel for channels-last images picks
// other pixels than its general one does. Which of them runs depends on a layout that Kiln does not keep.
void require_one_reading(const AtenCall& call, const Shape& size, int axis) {
  const Shape input = call.self().shape();
  if (size.size() == 1) return;
  const auto is_times = [&](int64_t factor) {
    return Dim::apply(Dim::Function::Equal, size[axis - 2], input[axis] * factor);
  };
  const Dim is_general = 1 - nearest_ignores_scale(input, size, axis);
  const Dim is_ambiguous =
      min(min(is_less(3, input[1]), is_less(1, input[axis])), min(is_general, max(is_times(1), is_times(2))));
  if (is_ambiguous != 1) return call.require_on_call(1 - is_ambiguous);
  require_true(scalar(call.graph(), DType::Bool, 0.0),
               "PyTorch's nearest resizing by this fraction depends on the memory layout (give the size instead)");
}

Results resize(const AtenCall& call, const std::string& mode) {
  if (call.dtype() == DType::UInt8 && call.self().rank() == 4 && !mode.starts_with("nearest"))
    return resize_bytes(call, mode == "cubic", false);
  const size_t rank = call.self().axis(2) > 0 ? call.self().rank() - 2 : 0;
  std::vector<double> scales{call.real_or("scales_d", 0), call.real_or("scales_h", 0),
                             call.real_or("scales_w", call.real_or("scales", 0))};
  scales.erase(scales.begin(), scales.end() - std::min<int64_t>(static_cast<int64_t>(rank), 3));
  if (call.has("scale_factors")) scales = call.reals("scale_factors");
  for (int axis = 0; mode == "nearest" && axis < std::ssize(scales); ++axis) {  // for targets that resize by themselves
    const bool is_fraction = scales[axis] != std::floor(scales[axis]);
    if (is_fraction && scales[axis] > 1) require_one_reading(call, recorded_extents(call, rank), axis + 2);
    if (is_fraction && nearest_ignores_scale(call.self().shape(), recorded_extents(call, rank), axis + 2) == 1)
      scales[axis] = 0;
  }
  return call.graph().add(Op::Resize, {call.self()},
                          {{"mode", mode},
                           {"size", recorded_extents(call, rank)},
                           {"scales", scales},
                           {"align_corners", flag(call.flag_or("align_corners", false))}});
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
    {"upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec upsample_nearest1d upsample_nearest2d "
     "upsample_nearest3d",
     [](const AtenCall& call) { return resize(call, "nearest"); }},
    {"_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec "
     "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
     [](const AtenCall& call) { return resize(call, "nearest-exact"); }},
    {"upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_linear1d upsample_bilinear2d "
     "upsample_trilinear3d",
     [](const AtenCall& call) { return resize(call, "linear"); }},
    {"upsample_bicubic2d.vec upsample_bicubic2d", [](const AtenCall& call) { return resize(call, "cubic"); }},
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
    Filter filter = antialias ? resize.antialiasing_filter() : filter_without_antialiasing(resize);
    const Value unit = fixed_point_unit(*filter.weights);
    filter.weights = cast(*filter.weights * unit + sign(*filter.weights) * 0.5, DType::Int32);
    const Value divisor = cast(unit, DType::Int32);
    x = minimum(maximum(filtered(x, axis, filter) + divisor / 2, 0) / divisor, 255);
  }
  return cast(x, DType::UInt8);
}

Rules resampling_rules() { return kResamplingRules; }

}  // namespace kiln::aten
