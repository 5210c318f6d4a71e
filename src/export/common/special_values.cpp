// Keeps NaN and the infinities where a target's own operator would lose them.
#include <cmath>

#include "core/elements.h"
#include "export/common/decompositions.h"
#include "export/common/patterns.h"
#include "ir/windows.h"

namespace kiln::exporting {
namespace {

// Beyond this, the weights that sum a window would bloat the file.
constexpr int64_t kMaxSummedTaps = 256;

// NaN for each window that has one, and otherwise too little to change its maximum. Runtimes make one cheap pass of
// this convolution, in the layout that they keep for the others, and add its result in the same pass.
Value nan_of_windows(Value rectified, const Attributes& attributes) {
  Shape shape = attributes.dims("kernel");
  const bool has_range = rectified.dtype() == DType::Float32;
  const double weight = has_range ? 0x1p-26 / product(shape).evaluate_real({}) : -1;
  shape.insert(shape.begin(), {rectified.size(1), 1});
  const Tensor weights =
      tensor_of(rectified.dtype(), evaluate(shape, {}), std::vector(product(shape).constant(), weight));
  const Attributes window = attributes_of(window_of(attributes, rectified.rank() - 2));
  Graph& graph = rectified.graph();
  const Value sums =
      graph.add(Op::Conv, {rectified, constant(graph, weights)}, window.with("groups", rectified.size(1).constant()));
  return has_range ? sums : clamp(sums, 0, HUGE_VAL);
}

Value pool_keeping_nan(const Rewriting& at) {
  const Value x = at.operands[0];
  if (is_rectified(x)) return mark_legal(at) + nan_of_windows(x, at.node.attributes);
  // A maximum that starts from the least float gives that for -inf. No halved number is so low, and doubled it is -inf.
  return mark_legal(Op::MaxPool, std::vector{x * 0.5}, at.node.attributes) * 2 +
         nan_of_windows(clamp(x, 0, HUGE_VAL), at.node.attributes);
}

}  // namespace

Value keeping_nan(const Rewriting& at) {
  const Op op = at.node.op;
  const Value x = at.operands[0];
  const auto same_way = [&](Op other, Value marks) {
    return mark_legal(other, std::vector{marks}, at.node.attributes);
  };
  if (op == Op::ArgMax || op == Op::ArgMin) {
    const Value marks = cast(is_nan(x), DType::Float32);
    return where(sum(marks, {at.node.attributes.integer("axis")}) > 0, same_way(Op::ArgMax, marks), mark_legal(at));
  }
  if (op == Op::ScatterReduce) {
    const Value arrivals =
        scatter(cast(is_nan(x), DType::Float32), at.operands[1], cast(is_nan(at.operands[2]), DType::Float32),
                at.node.attributes.integer("axis"), true);
    return where(arrivals > 0, NAN, mark_legal(at));
  }
  if (op == Op::MaxPool && x.size(1).is_constant() &&
      product(at.node.attributes.dims("kernel")).constant() <= kMaxSummedTaps) {
    return pool_keeping_nan(at);
  }
  const double start = op == Op::Min ? HUGE_VAL : -HUGE_VAL;
  const Value marks = cast(not_equal(x, start), DType::Float32) + cast(is_nan(x), DType::Float32);
  const Value top = same_way(op == Op::Min ? Op::Max : op, marks);
  return where(top > 1.5, NAN, where(top > 0.5, mark_legal(at), start));
}

Value sort_in_two_passes(const Rewriting& at) {
  const Value x = at.operands[0];
  const int64_t axis = at.node.attributes.integer("axis");
  const auto order_of = [&](Value keys) { return mark_legal(Op::ArgSort, std::vector{keys}, at.node.attributes); };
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

}  // namespace kiln::exporting
