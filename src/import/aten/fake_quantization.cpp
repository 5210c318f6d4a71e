// Rounding that training sees through. Its value is a `quantize` and a `dequantize`, as in a converted model, and an
// `overwrite` gives it the gradient of another expression, which is never computed.
#include <cfloat>
#include <cmath>

#include "import/aten/quantization.h"
#include "ir/quantized.h"

namespace kiln::aten {
namespace {

DType narrowest_for(const QuantizationGrid& grid) {
  for (const Format format : {Format::Int8, Format::UInt8, Format::Int16}) {
    if (grid.min >= info(format).min && grid.max <= info(format).max) return info(format).dtype;
  }
  return DType::Int32;
}

struct FakeQuantization {
  Value x;
  QuantizationGrid grid;

  FakeQuantization(Value input, const QuantizationGrid& given)
      : x(input), grid{detach(given.scale), detach(given.zero_point), given.min, given.max} {
    // The importer finds a fixed range only in bare constants.
    if (uniform_value(given.scale) && uniform_value(given.zero_point)) grid = given;
  }

  Value steps() const { return cast(detach(x), DType::Float32) * (1.0 / grid.scale); }
  Value unclamped() const { return unary(Op::Round, steps()) + grid.zero_point; }
  Value in_range(Value numbers) const { return (numbers >= grid.min) & (numbers <= grid.max); }
  Value value() const { return cast(grid.reals(grid.numbers(detach(x), narrowest_for(grid))), x.dtype()); }
  Value straight_through() const { return binary(Op::Overwrite, where(in_range(unclamped()), x, 0), value()); }
};

Results fake_by_tensor(const AtenCall& call) {
  return FakeQuantization(call.self(), grid_by_tensor(call)).straight_through();
}

Results fake_by_channel(const AtenCall& call) {
  const Value x = call.self();
  const Value zero_points = call.tensor(call.has("zero_points") ? "zero_points" : "zero_point");
  const Value scales = call.tensor(call.has("scales") ? "scales" : "scale");
  // PT2E's form drops a zero point's fraction, and ATen's rounds after adding it.
  const bool has_fraction = is_floating(zero_points.dtype()) && call.has("zero_point");
  const FakeQuantization fake(
      x, grid_by_channel(call, x, scales, has_fraction ? zero_points : cast(zero_points, DType::Int32)));
  if (!has_fraction) return fake.straight_through();
  const Value numbers = unary(Op::Round, fake.steps() + fake.grid.zero_point);
  const Value value = (clamp(numbers, fake.grid.min, fake.grid.max) - fake.grid.zero_point) * fake.grid.scale;
  return binary(Op::Overwrite, where(fake.in_range(numbers), x, 0), cast(value, x.dtype()));
}

// Learned step size quantisation: the scale and the zero point have gradients too.
Results learnable(const AtenCall& call) {
  const Value x = call.self();
  const QuantizationGrid learned = call.has("axis")
                                       ? grid_by_channel(call, x, call.tensor("scale"), call.tensor("zero_point"))
                                       : grid_by_tensor(call);
  QuantizationGrid whole = learned;
  whole.zero_point = clamp(unary(Op::Round, learned.zero_point), learned.min, learned.max);
  const FakeQuantization fake(x, whole);
  const Value inside = fake.in_range(fake.unclamped());
  const Value kept = clamp(fake.unclamped(), whole.min, whole.max) - fake.grid.zero_point;
  const Value of_parameters = learned.scale * where(inside, kept - fake.steps(), kept) +
                              learned.zero_point * where(inside, 0, -fake.grid.scale);
  const Value carrier = where(inside, x, 0) + cast(of_parameters * call.real_or("grad_factor", 1), x.dtype());
  return binary(Op::Overwrite, carrier, fake.value());
}

// The scale and zero point that FBGEMM chooses for a range.
std::pair<Value, Value> parameters_for(Value least, Value most, double min, double max, bool is_symmetric) {
  constexpr double kLeastScale = 6.1e-5F;
  const Value is_centred = (least < 0.0) & (most > 0.0);
  if (is_symmetric) {
    const double half = std::floor((max - min) / 2);
    const Value step = cast(maximum(abs(least / (half + 1)), abs(most / half)), DType::Float64);
    least = where(is_centred, cast(step * -(half + 1), DType::Float32), least);
    most = where(is_centred, cast(step * half, DType::Float32), most);
  }
  const Value low = cast(minimum(least, 0), DType::Float64);
  const Value high = cast(maximum(most, 0), DType::Float64);
  Value scale = cast((high - low) / (max - min), DType::Float32);
  scale = where(scale < 1 / FLT_MAX, 0.1, scale);
  // Raising the scale to its least widens the range in proportion, which leaves the zero point.
  Value zero_point = min - low / cast(scale, DType::Float64);
  if (is_symmetric) zero_point = where(is_centred, (min + max) / 2, zero_point);
  return {maximum(scale, kLeastScale), cast(unary(Op::Round, clamp(zero_point, min, max)), DType::Float32)};
}

Value chosen(Value flag, Value on, Value off) {
  if (const std::optional<double> fixed = uniform_value(flag)) return *fixed != 0 ? on : off;
  return where(not_equal(reshape(flag, {}), 0), on, off);
}

// Follows its input's range with a moving average, and rounds by that.
Results observed(const AtenCall& call) {
  const Value x = call.self();
  const bool is_by_channel = call.flag_or("per_row_fake_quant", false);
  const int64_t channel_axis = call.integer("ch_axis");
  Sizes axes = axis_range(0, x.rank());
  if (is_by_channel) std::erase(axes, x.axis(channel_axis));
  const auto store = [&](std::string_view name, Value flag, Value value) {
    const Value old = call.tensor(name);
    const Value stored = chosen(flag, reshape(cast(value, old.dtype()), old.shape()), old);
    if (stored.id() != old.id()) call.overwrite(name, stored);
    return flatten(stored);
  };
  const auto follow = [&](std::string_view name, Op extreme) {
    const Value seen = flatten(reduce(extreme, detach(x), axes));
    const Value old = flatten(call.tensor(name));
    require<UnsupportedError>(old.shape() == seen.shape(),
                              "its observer has yet to learn how many channels there are; call the model once first");
    const Value moved = old + (seen - old) * call.real("averaging_const");
    return store(name, call.tensor("observer_on"), where(equal(abs(old), HUGE_VAL), seen, moved));
  };
  const Value least = follow("running_min", Op::Min);
  const Value most = follow("running_max", Op::Max);
  const Value rounds = call.tensor("fake_quant_on");
  require_true((least <= most) | equal(rounds, 0), "A quantisation observer has seen no data, or a NaN");
  const double min = call.real("quant_min");
  const double max = call.real("quant_max");
  const auto [scale, zero_point] = parameters_for(least, most, min, max, call.flag_or("symmetric_quant", false));
  store("scale", rounds, scale);
  store("zero_point", rounds, zero_point);
  const QuantizationGrid grid = is_by_channel ? grid_by_channel(call, x, scale, zero_point)
                                              : QuantizationGrid{reshape(scale, {}), reshape(zero_point, {}), min, max};
  return chosen(rounds, FakeQuantization(x, grid).straight_through(), x);
}

constexpr ImportRule kFakeQuantizationRules[] = {
    in_float32("fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams", fake_by_tensor),
    in_float32("fake_quantize_per_channel_affine quantized_decomposed::fake_quant_per_channel", fake_by_channel),
    in_float32("_fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine", learnable),
    in_float32("fused_moving_avg_obs_fake_quant", observed),
};

}  // namespace

Rules fake_quantization_rules() { return kFakeQuantizationRules; }

}  // namespace kiln::aten
