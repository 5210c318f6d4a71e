// Reductions, and the operators that move elements.
#include <algorithm>
#include <limits>

#include "autodiff/backward.h"
#include "autodiff/subgraph_gradients.h"

namespace kiln {
namespace {

Value flipped(Value x, int64_t axis) { return along(Op::Flip, x, axis); }
Value sums_from_the_end(Value x, int64_t axis) { return flipped(along(Op::CumSum, flipped(x, axis), axis), axis); }

// The product of all that comes before each element of the last axis.
Value products_before(Value x) {
  Shape before(x.rank(), 0);
  before.back() = 1;
  return slice(along(Op::CumProd, pad(x, before, Shape(x.rank(), 0), 1), -1), -1, 0, x.size(-1));
}

// The product of the others, found without dividing so that zeros need no care.
void product_rule(const Backward& back) {
  const Sizes& axes = back.attributes().integers("axes");
  Sizes order = axis_range(0, back.input(0).rank());
  const auto reduced =
      std::ranges::stable_partition(order, [&](int64_t axis) { return std::ranges::count(axes, axis) == 0; });
  const Value moved = permute(back.input(0), order);
  Shape shape(moved.shape().begin(), moved.shape().end() - std::ssize(reduced));
  shape.push_back(product(std::span(moved.shape()).last(axes.size())));
  const Value rows = widened(reshape(moved, shape));
  const Value others = products_before(rows) * flipped(products_before(flipped(rows, -1)), -1);
  back.contribute(0, widened(back.incoming()) * permute(reshape(others, moved.shape()), inverse_order(order)));
}

// Before a line's first zero, each result divides by its factor. That zero's own gradient comes from the products
// that leave it out, and nothing after it has any effect.
void running_product_rule(const Backward& back) {
  const Value x = widened(back.input(0));
  const Value g = widened(back.incoming());
  const Value is_zero = equal(x, 0);
  const Value zeros_so_far = along(Op::CumSum, cast(is_zero, x.dtype()), back.axis());
  const Value is_first_zero = is_zero & equal(zeros_so_far, 1);
  const Value factors = where(is_first_zero, 1, x);
  const Value products = along(Op::CumProd, factors, back.axis());
  const Value before = sums_from_the_end(g * widened(back.result()), back.axis()) / factors;
  const Value at_zero = sums_from_the_end(g * products, back.axis());
  back.contribute(0, where(equal(zeros_so_far, 0), before, where(is_first_zero, at_zero, 0)));
}

// Each element gets the sum of g exp(x - y) over the results from its own on. That is taken in logarithms, where
// neither factor overflows, and so for the two signs of g apart.
void running_log_sum_rule(const Backward& back) {
  const Value x = cast(back.input(0), DType::Float64);
  const Value y = along(Op::LogCumSumExp, x, back.axis());  // a large result's rounding would be a factor's error
  const auto from_positive = [&](Value g) {
    const Value is_absent = g <= 0;
    const Value terms = where(is_absent, std::numeric_limits<float>::lowest(), log(where(is_absent, 1, g)) - y);
    return exp(flipped(along(Op::LogCumSumExp, flipped(terms, back.axis()), back.axis()), back.axis()) + x);
  };
  const Value g = cast(back.incoming(), DType::Float64);
  back.contribute(0, from_positive(g) - from_positive(-g));
}

// Equal extremes share the gradient.
void extreme_rule(const Backward& back) {
  const Value x = back.input(0);
  const Value wins = cast(equal(x, back.result()) | not_equal(x, x), widened(x.dtype()));
  back.contribute(0, wins * (widened(back.incoming()) / sum(wins, back.attributes().integers("axes"))));
}

void concat_rule(const Backward& back) {
  Dim start = 0;
  for (size_t i = 0; i < back.input_count(); ++i) {
    back.contribute(i, slice(back.incoming(), back.axis(), start, back.input(i).size(back.axis())));
    start = start + back.input(i).size(back.axis());
  }
}

void pad_rule(const Backward& back) {
  Value inside = back.incoming();
  for (int axis = 0; axis < inside.rank(); ++axis) {
    inside = slice(inside, axis, back.attributes().dims("before")[axis], back.input(0).size(axis));
  }
  back.contribute(0, inside);
}

void update_slice_rule(const Backward& back) {
  const Value values = back.input(1);
  back.contribute(0, back.graph().add(Op::UpdateSlice, {back.incoming(), full_like(values, 0)}, back.attributes()));
  back.contribute(1, slice(back.incoming(), back.axis(), back.attributes().dim("start"), values.size(back.axis()),
                           back.attributes().integer("step")));
}

template <Op kStore>
void lookup_rule(const Backward& back) {
  back.contribute(0, back.graph().add(kStore, {full_like(back.input(0), 0), back.input(1), back.incoming()},
                                      back.attributes().with("accumulate", flag(true))));
}

template <Op kLookup>
void store_rule(const Backward& back) {
  const Value g = back.incoming();
  const std::vector cleared{g, back.input(1), full_like(back.input(2), 0)};
  back.contribute(
      0, back.attributes().flag("accumulate") ? g : back.graph().add(back.result().op(), cleared, back.attributes()));
  back.contribute(2, back.graph().add(kLookup, {g, back.input(1)}, back.attributes().without("accumulate")));
}

// Equal extremes share the gradient, as in a reduction.
void scatter_extreme_rule(const Backward& back) {
  const Value indices = back.input(1);
  const Value kept = cast(equal(back.input(0), back.result()), back.result().dtype());
  const Value won = cast(equal(back.input(2), gather(back.result(), indices, back.axis())), kept.dtype());
  const Value share = back.incoming() / scatter(kept, indices, won, back.axis(), true);
  back.contribute(0, kept * share);
  back.contribute(2, won * gather(share, indices, back.axis()));
}

// A factor's gradient is the product of the others, which is zero if any zero but itself is among them.
void scatter_product_rule(const Backward& back) {
  const Value x = back.input(0);
  const Value indices = back.input(1);
  const Value values = back.input(2);
  const auto zeros_in = [](Value factors) { return cast(equal(factors, 0), DType::Int64); };
  const auto without_zeros = [](Value factors) { return where(equal(factors, 0), 1, factors); };
  const Value zeros = scatter(zeros_in(x), indices, zeros_in(values), back.axis(), true);
  const Value scaled =
      back.incoming() *
      back.graph().add(Op::ScatterReduce, {without_zeros(x), indices, without_zeros(values)}, back.attributes());
  back.contribute(0, where(zeros > zeros_in(x), 0, scaled / without_zeros(x)));
  back.contribute(2, where(gather(zeros, indices, back.axis()) > zeros_in(values), 0,
                           gather(scaled, indices, back.axis()) / without_zeros(values)));
}

}  // namespace

GradientRule structure_gradient(Op op) {
  using B = const Backward&;
  switch (op) {
    case Op::Sum: return [](B back) { back.contribute(0, broadcast(back.incoming(), back.input(0).shape())); };
    case Op::AllReduce: return [](B back) { back.contribute(0, unary(Op::AllReduce, back.incoming())); };
    case Op::Prod: return product_rule;
    case Op::Max:
    case Op::Min: return extreme_rule;
    case Op::CumSum: return [](B back) { back.contribute(0, sums_from_the_end(back.incoming(), back.axis())); };
    case Op::CumProd: return running_product_rule;
    case Op::LogCumSumExp: return running_log_sum_rule;
    // Positions pass no gradient. Having a rule keeps these composites whole.
    case Op::CumArgMax:
    case Op::CumArgMin:
    case Op::SearchSorted:
    case Op::TruePositions: return [](B) {};
    case Op::Reshape: return [](B back) { back.contribute(0, reshape(back.incoming(), back.input(0).shape())); };
    case Op::Permute:
      return [](B back) {
        back.contribute(0, permute(back.incoming(), inverse_order(back.attributes().integers("order"))));
      };
    case Op::Broadcast: return [](B back) { back.contribute(0, back.incoming()); };
    case Op::Slice: return [](B back) { back.contribute_to_slice(); };
    case Op::UpdateSlice: return update_slice_rule;
    case Op::Concat: return concat_rule;
    case Op::Flip: return [](B back) { back.contribute(0, flipped(back.incoming(), back.axis())); };
    case Op::Pad: return pad_rule;
    case Op::Take: return lookup_rule<Op::Put>;
    case Op::Gather: return lookup_rule<Op::Scatter>;
    case Op::Put: return store_rule<Op::Take>;
    case Op::Scatter: return store_rule<Op::Gather>;
    case Op::ScatterReduce:
      return [](B back) {
        back.attributes().text("reduction") == "prod" ? scatter_product_rule(back) : scatter_extreme_rule(back);
      };
    case Op::While: return loop_rule;
    case Op::Cond: return cond_rule;
    case Op::CustomGradient: return custom_gradient_rule;
    default: return nullptr;
  }
}

}  // namespace kiln
