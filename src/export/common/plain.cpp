#include "export/common/plain.h"

#include <bit>
#include <cmath>

#include "core/elements.h"
#include "ir/windows.h"

namespace kiln::exporting {
namespace {

// The least that any element can be is known for the usual input of a pool.
bool is_rectified(Value x) { return x.op() == Op::Clamp && x.attributes().real("min") >= 0; }

// The sum of a window is NaN just where its maximum should be, and a negated sum rectifies to zero elsewhere. Runtimes
// fuse this into one cheap pass in the layout that they keep for convolutions.
Value rectified_pool_keeping_nan(const Rewriting& at) {
  const Value x = at.operands[0];
  Shape shape = at.node.attributes.dims("kernel");
  shape.insert(shape.begin(), {x.size(1), 1});
  const Value weights =
      constant(at.graph, tensor_of(x.dtype(), evaluate(shape, {}), std::vector<double>(product(shape).constant(), -1)));
  const Attributes window = attributes_of(window_of(at.node.attributes, x.rank() - 2));
  const Value sums = at.graph.add(Op::Conv, {x, weights}, window.with("groups", x.size(1).constant()));
  return as_is(at) + clamp(sums, 0, HUGE_VAL);
}

// The first place that holds the extreme. For floats, the target's max and min must keep NaN.
Value place_of_extreme(const Rewriting& at) {
  const Value x = at.operands[0];
  const auto axis = static_cast<int>(at.node.attributes.integer("axis"));
  Value wins = equal(x, reduce(at.node.op == Op::ArgMax ? Op::Max : Op::Min, x, {axis}));
  if (is_floating(x.dtype())) wins = wins | is_nan(x);
  return reduce(Op::Min, where(wins, spread(iota(at.graph, x.size(axis)), axis, x.rank()), x.size(axis)), {axis});
}

}  // namespace

Value in_plainer_operators(const Rewriting& at) {
  const Op op = at.node.op;
  if (info(op).expand != nullptr) return info(op).expand(at.operands, at.node.attributes);
  if (op >= Op::MaxPool && op <= Op::AvgPoolGrad) return plain_pooling(at);
  switch (op) {
    case Op::Random: return plain_random(at);
    case Op::ArgMax:
    case Op::ArgMin: return place_of_extreme(at);
    case Op::CumSum:
    case Op::CumProd: return plain_scan(at);
    case Op::UpdateSlice: return plain_update_slice(at);
    case Op::Flip: {
      const int64_t axis = at.node.attributes.integer("axis");
      const Dim size = at.operands[0].size(axis);
      return take(at.operands[0], (size - 1) - iota(at.graph, size), axis);
    }
    case Op::Gather:
    case Op::Scatter: return flat_indexing(at);
    case Op::Conv:
    case Op::ConvWeightGrad: return convolution_as_product(at);
    case Op::ConvTranspose: return transposed_as_convolution(at);
    default: break;
  }
  const std::optional<Value> result = plain_function(at);
  require<UnsupportedError>(result.has_value(), "it has no such operator for {}", working_dtype(at));
  return *result;
}

Value keeping_nan(const Rewriting& at) {
  const Op op = at.node.op;
  const Value x = at.operands[0];
  const auto same_way = [&](Op other, Value marks) { return as_is(other, std::vector{marks}, at.node.attributes); };
  if (op == Op::ArgMax || op == Op::ArgMin) {
    const Value marks = cast(is_nan(x), DType::Float32);
    return where(sum(marks, {at.node.attributes.integer("axis")}) > 0, same_way(Op::ArgMax, marks), as_is(at));
  }
  if (op == Op::MaxPool && is_rectified(x) && x.size(1).is_constant()) return rectified_pool_keeping_nan(at);
  const double start = op == Op::Min ? HUGE_VAL : -HUGE_VAL;
  const Value marks = cast(not_equal(x, start), DType::Float32) + cast(is_nan(x), DType::Float32);
  const Value top = same_way(op == Op::Min ? Op::Max : op, marks);
  return where(top > 1.5, NAN, where(top > 0.5, as_is(at), start));
}

Value sort_in_two_passes(const Rewriting& at) {
  const Value x = at.operands[0];
  const int64_t axis = at.node.attributes.integer("axis");
  const auto order_of = [&](Value keys) { return as_is(Op::ArgSort, std::vector{keys}, at.node.attributes); };
  const Value by_value = order_of(where(is_nan(x), 0, x));
  return gather(by_value, order_of(gather(cast(is_nan(x), DType::Float32), by_value, axis)), axis);
}

Value unsafe_softmax(const Rewriting& at) {
  const Value x = at.operands[0];
  const Value result = at.graph.add(Op::Softmax, {x}, at.node.attributes.without("safe"));
  // Only a mask puts -inf in a whole row of attention's scores. It is smaller than they, and some runtimes' sums
  // turn an infinity into the largest number.
  const auto are_scores = [](Value y) {
    return y.op() == Op::Mul && y.operand(0).op() == Op::MatMul && uniform_value(y.operand(1));
  };
  if (are_scores(x)) return result;
  const Value mask = x.op() == Op::Add && are_scores(x.operand(0)) ? with_rank(x.operand(1), x.rank()) : x;
  const Value open = sum(cast(not_equal(mask, -HUGE_VAL), DType::Float32), {at.node.attributes.integer("axis")});
  return where(open > 0, result, 0);
}

bool resizes_by_ratio(const Rewriting& at) {
  const Value x = at.operands[0];
  const Attributes& attributes = at.node.attributes;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Dim& size = attributes.dims("size")[axis - 2];
    const std::optional<Dim> ratio = divide_exactly(size, x.size(axis));
    const bool is_whole = ratio && ratio->is_constant();
    // Which sample is nearest hangs on rounding, unless the spacing is exact.
    if (attributes.text("mode").starts_with("nearest") &&
        !(is_whole && std::has_single_bit(static_cast<uint64_t>(ratio->constant())))) {
      return false;
    }
    const double scale = attributes.reals("scales")[axis - 2];
    if (scale == 0 || attributes.flag("align_corners")) continue;
    const bool is_fixed = size.is_constant() && x.size(axis).is_constant();
    if (is_whole ? scale != static_cast<double>(ratio->constant())
                 : !is_fixed || scale * x.size(axis).evaluate_real({}) != size.evaluate_real({})) {
      return false;
    }
  }
  return true;
}

}  // namespace kiln::exporting
