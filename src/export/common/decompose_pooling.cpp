#include <cmath>

#include "export/common/decompositions.h"
#include "ir/windows.h"

namespace kiln::exporting {
namespace {

// A pool along one axis. Its tables have a row for each result, or for each input, and go on the data's axes
// `axis` and `axis + 1`.
class AxisPool {
 public:
  AxisPool(const Rewriting& at, int axis, const Shape& wide, const Shape& narrow)
      : graph_(at.graph),
        attributes_(at.node.attributes),
        axis_(axis),
        rank_(static_cast<int>(wide.size())),
        size_(wide[axis]),
        count_(narrow[axis]),
        adaptive_(attributes_.has("adaptive")) {
    if (adaptive_) {
      width_ = divide_exactly(size_, count_).value_or(min(size_, ceil_divide(size_, count_) + 1));
      return;
    }
    const Window window = window_of(attributes_, rank_ - 2);
    width_ = attributes_.dims("kernel")[axis - 2];
    stride_ = window.stride[axis - 2];
    dilation_ = window.dilation[axis - 2];
    before_ = window.pad_before[axis - 2];
    after_ = window.pad_after[axis - 2];
  }

  Value maxima(Value x) const { return reduced(Op::Max, windows(x, neutral_element(graph_, Op::Max, x.dtype()))); }
  Value averages(Value x) const { return reduced(Op::Sum, windows(x, 0)) / divisors(x.dtype()); }

  // As in PyTorch: the first of equals, but the last NaN.
  Value choices(Value x) const {
    const Value seen = windows(x, neutral_element(graph_, Op::Max, x.dtype()));
    const Value places = placed(cast(positions(), DType::Int32));
    const Value wins = equal(seen, unsqueeze(maxima(x), axis_ + 1)) & placed(reads(results(), positions()));
    const Value best = reduced(Op::Min, where(is_nan(seen), -1 - places, where(wins, places, size_)));
    return where(best < 0, -1 - best, best);
  }

  // Each input gathers from the few windows that can hold it, so no runtime has to scatter.
  Value maximum_gradient(Value gradient, Value choices) const {
    const Value chosen = equal(sampled(choices, readers(), count_), placed(cast(inputs(), DType::Int32)));
    return reduced(Op::Sum, where(chosen & placed(exists(readers())), sampled(gradient, readers(), count_), 0));
  }

  Value average_gradient(Value gradient) const {
    const Value shares = sampled(gradient / divisors(gradient.dtype()), readers(), count_);
    return reduced(Op::Sum, where(placed(exists(readers()) & reads(readers(), inputs())), shares, 0));
  }

 private:
  Value results() const { return unsqueeze(iota(graph_, count_), 1); }
  Value inputs() const { return unsqueeze(iota(graph_, size_), 1); }
  Value exists(Value result) const { return (result >= 0) & (result < count_); }
  Value start_of(Value result) const { return adaptive_ ? result * size_ / count_ : result * stride_ - before_; }
  Value positions() const { return start_of(results()) + iota(graph_, width_) * dilation_; }

  Value reads(Value result, Value position) const {
    const Value offset = position - start_of(result);
    const Value inside = (position >= 0) & (position < size_) & (offset >= 0);
    if (adaptive_) return inside & (position * count_ < (result + 1) * size_);
    const Value within = inside & (offset < width_ * dilation_);
    return dilation_ == 1 ? within : within & equal(offset / dilation_ * dilation_, offset);
  }

  Value readers() const {
    if (adaptive_) return inputs() * count_ / size_ + iota(graph_, ceil_divide(count_, size_) + 1);
    return (inputs() + before_) / stride_ - iota(graph_, ceil_divide((width_ - 1) * dilation_ + 1, stride_));
  }

  Value placed(Value table) const {
    Shape shape(rank_ + 1, 1);
    std::ranges::copy(table.shape(), shape.begin() + axis_);
    return reshape(table, shape);
  }

  Value sampled(Value x, Value table, const Dim& size) const {
    return take(x, minimum(maximum(table, 0), size - 1), axis_);
  }

  Value windows(Value x, const Operand& outside) const {
    const Dim end = (count_ - 1) * stride_ + (width_ - 1) * dilation_ + 1;
    if (adaptive_ ? width_ * count_ == size_ : before_ == 0 && is_less(size_, end) == 0)
      return take(x, positions(), axis_);
    return where(placed(reads(results(), positions())), sampled(x, positions(), size_), outside);
  }

  Value reduced(Op op, Value x) const { return squeeze(reduce(op, x, {axis_ + 1}), {axis_ + 1}); }

  Value divisors(DType dtype) const {
    if (attributes_.has("divisor")) return scalar(graph_, dtype, Dim(axis_ == 2 ? attributes_.integer("divisor") : 1));
    const bool counts_padding = !adaptive_ && attributes_.flag("count_padding");
    const Value counted = counts_padding ? positions() < size_ + after_ : reads(results(), positions());
    return spread(sum(cast(counted, dtype), {1}), axis_, rank_);
  }

  Graph& graph_;
  const Attributes& attributes_;
  int axis_;
  int rank_;
  Dim size_;
  Dim count_;
  bool adaptive_;
  Dim width_;
  Dim stride_ = 1;
  Dim dilation_ = 1;
  Dim before_;
  Dim after_;
};

}  // namespace

Value decompose_pooling(const Rewriting& at) {
  const Op op = at.node.op;
  const DType dtype = at.operands[0].dtype();
  const bool backward = op == Op::MaxPoolGrad || op == Op::AvgPoolGrad;
  const Shape wide = backward ? at.node.type.shape : at.operands[0].shape();
  const Shape narrow = backward ? at.operands.back().shape() : at.node.type.shape;
  const int rank = at.node.type.rank();
  const auto pool = [&](int axis) { return AxisPool(at, axis, wide, narrow); };
  const bool averages = op == Op::AvgPool || op == Op::AvgPoolGrad;
  Value x = averages ? cast(at.operands[0], std::max(dtype, DType::Float32)) : at.operands[0];
  std::vector<Value> choices(rank);
  for (int axis = rank - 1; axis >= 2; --axis) {
    if (op == Op::MaxPoolIndex || op == Op::MaxPoolGrad) choices[axis] = pool(axis).choices(x);
    if (op == Op::AvgPoolGrad) x = pool(axis).average_gradient(x);
    if (op != Op::AvgPoolGrad) x = averages ? pool(axis).averages(x) : pool(axis).maxima(x);
  }
  if (op == Op::MaxPoolGrad) {
    x = at.operands[1];
    for (int axis = 2; axis < rank; ++axis) x = pool(axis).maximum_gradient(x, choices[axis]);
  } else if (op == Op::MaxPoolIndex) {
    x = cast(choices[rank - 1], DType::Int64);
    for (int axis = rank - 2; axis >= 2; --axis) {
      const Value chosen = cast(choices[axis], DType::Int64);
      x = chosen * product(std::span(wide).subspan(axis + 1)) + gather(x, chosen, axis);
    }
  }
  return cast(x, at.node.type.dtype);
}

std::optional<Attributes> regular_pool(const Rewriting& at) {
  const Attributes& attributes = at.node.attributes;
  const Value x = at.operands[0];
  const size_t rank = x.rank() - 2;
  const bool adaptive = attributes.has("adaptive");
  if (attributes.has("divisor")) return std::nullopt;
  Window window =
      adaptive ? Window{Sizes(rank), Sizes(rank, 1), Sizes(rank), Sizes(rank)} : window_of(attributes, rank);
  Shape kernel = attributes.dims(adaptive ? "adaptive" : "kernel");
  for (size_t axis = 0; axis < rank; ++axis) {
    const Dim& size = x.shape()[axis + 2];
    const Dim& count = at.node.type.shape[axis + 2];
    const std::optional<Dim> width = adaptive ? divide_exactly(size, count) : kernel[axis];
    if (!width || !width->is_constant()) return std::nullopt;
    kernel[axis] = *width;
    if (adaptive) window.stride[axis] = width->constant();
    if (!attributes.flag("ceil")) continue;
    const Dim needed =
        (count - 1) * window.stride[axis] + (*width - 1) * window.dilation[axis] + 1 - size - window.pad_before[axis];
    if (!needed.is_constant()) return std::nullopt;
    if (needed.constant() <= window.pad_after[axis]) continue;
    if (attributes.flag("count_padding")) return std::nullopt;  // the overhang is never counted
    window.pad_after[axis] = needed.constant();
  }
  return attributes_of(window).with("kernel", kernel).with("count_padding", flag(attributes.flag("count_padding")));
}

}  // namespace kiln::exporting
