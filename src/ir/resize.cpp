#include <cmath>

#include "ir/builder.h"
#include "ir/expansions.h"

namespace kiln {
namespace {

// Resizes one axis. Positions are computed in PyTorch's precision, so that they round to the same samples.
class AxisResizer {
 public:
  AxisResizer(Value x, int axis, const Attributes& attributes)
      : x_(x),
        axis_(axis),
        size_(attributes.dims("size")[axis - 2]),
        scale_(attributes.reals("scales")[axis - 2]),
        aligned_(attributes.flag("align_corners")),
        precision_(std::max(x.dtype(), DType::Float32)),
        by_ratio_(attributes.text("mode") == "nearest" && scale_ != std::floor(scale_)
                      ? nearest_ignores_scale(x.shape(), attributes.dims("size"), axis)
                      : 0) {}

  Value nearest(double offset) const { return sample((targets() + offset) * spacing()); }

  Value linear() const {
    // PyTorch copies an axis whose size stays, whatever the scale.
    const Value source = where(equal(number(size_), x_.size(axis_)), targets(), maximum(sources(), 0));
    const Value below = minimum(unary(Op::Floor, source), x_.size(axis_) - 1);
    const Value fraction = clamp(source - below, 0, 1);
    return weighted(below, 1 - fraction) + weighted(below + 1, fraction);
  }

  Value cubic() const {
    constexpr double kSharpness = -0.75;
    const auto near = [](Value t) { return cubic_near(t, kSharpness); };
    const auto far = [](Value t) { return cubic_far(t, kSharpness); };
    const Value source = sources();
    const Value below = unary(Op::Floor, source);
    const Value t = source - below;
    return weighted(below - 1, far(t + 1)) + weighted(below, near(t)) + weighted(below + 1, near(1 - t)) +
           weighted(below + 2, far(2 - t));
  }

 private:
  Value number(const Dim& size) const { return scalar(x_.graph(), precision_, size); }
  Value targets() const { return cast(iota(x_.graph(), size_), precision_); }
  Value sources() const { return aligned_ ? targets() * spacing() : (targets() + 0.5) * spacing() - 0.5; }

  Value spacing() const {
    if (aligned_) return number(x_.size(axis_) - 1) / max(size_ - 1, 1);
    const Value ratio = number(x_.size(axis_)) / size_;
    if (scale_ <= 0) return ratio;
    const Value given = scalar(x_.graph(), precision_, 1 / scale_);
    return by_ratio_ == 0 ? given : where(number(by_ratio_) > 0, ratio, given);
  }

  Value sample(Value positions) const {
    return take(x_, minimum(maximum(cast(positions, DType::Int64), 0), x_.size(axis_) - 1), axis_);
  }

  Value weighted(Value positions, Value weights) const { return sample(positions) * spread(weights, axis_, x_.rank()); }

  Value x_;
  int axis_;
  Dim size_;
  double scale_;
  bool aligned_;
  DType precision_;
  Dim by_ratio_;
};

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

Value expansions::resize(std::span<const Value> operands, const Attributes& attributes) {
  const std::string& mode = attributes.text("mode");
  const bool blends = !mode.starts_with("nearest");
  Value x = blends ? cast(operands[0], std::max(operands[0].dtype(), DType::Float32)) : operands[0];
  for (int axis = x.rank() - 1; axis >= 2; --axis) {
    const AxisResizer resizer(x, axis, attributes);
    if (blends) {
      x = mode == "linear" ? resizer.linear() : resizer.cubic();
    } else {
      x = resizer.nearest(mode == "nearest" ? 0 : 0.5);
    }
  }
  return cast(x, operands[0].dtype());
}

}  // namespace kiln
