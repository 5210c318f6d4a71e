// Resampling, Fourier transforms, linear systems and distances.
#include "autodiff/backward.h"
#include "ir/fourier.h"
#include "ir/linalg.h"
#include "ir/sampling.h"

namespace kiln {
namespace {

template <Op kGradient>
void resampling_rule(const Backward& back) {
  back.contribute(
      0, back.graph().add(kGradient, {back.incoming()}, back.attributes().with("input", back.input(0).shape())));
}

template <Op kForward>
void resampling_gradient_rule(const Backward& back) {
  back.contribute(0, back.graph().add(kForward, {back.incoming()}, back.attributes().without("input")));
}

// Along each coordinate, the samples' slopes are samples again, with the taps' weights differentiated.
Value points_gradient(Value image, Value points, Value factors, const Attributes& attributes) {
  if (attributes.text("mode") == "nearest") return full_like(points, 0);
  std::vector<Value> slopes;
  for (size_t coordinate = 0; coordinate < attributes.integers("derivatives").size(); ++coordinate) {
    Sizes orders = attributes.integers("derivatives");
    ++orders[coordinate];
    const Value samples = image.graph().add(Op::Sample, {image, points}, attributes.with("derivatives", orders));
    slopes.push_back(transpose(sum(widened(samples) * widened(factors), {1})));
  }
  return concat(slopes, 2);
}

void sample_rule(const Backward& back) {
  back.contribute(0, back.graph().add(Op::SampleGrad, {back.incoming(), back.input(1)},
                                      back.attributes().with("size", back.input(0).shape().without_first(2))));
  back.contribute(1, points_gradient(back.input(0), back.input(1), back.incoming(), back.attributes()));
}

void sample_gradient_rule(const Backward& back) {
  const Attributes attributes = back.attributes().without("size");
  back.contribute(0, back.graph().add(Op::Sample, {back.incoming(), back.input(1)}, attributes));
  back.contribute(1, points_gradient(back.incoming(), back.input(1), back.input(0), attributes));
}

void unfold_rule(const Backward& back) {
  const Shape& shape = back.input(0).shape();
  const Shape size = shape.without_first(shape.size() - back.attributes().dims("kernel").size());
  back.contribute(0, back.graph().add(Op::Fold, {back.incoming()}, back.attributes().with("size", size)));
}

void fold_rule(const Backward& back) {
  back.contribute(0, back.graph().add(Op::Unfold, {back.incoming()}, back.attributes().without("size")));
}

void sparse_product_rule(const Backward& back) {
  require<UnsupportedError>(!back.attributes().flag("largest"),
                            "A sparse product that keeps the largest term has no gradient");
  std::vector<Value> operands;
  for (size_t i = 0; i < back.input_count(); ++i) operands.push_back(back.input(i));
  const auto [x, sources, given, weights] = SparseProduct::of(operands);
  const Value targets = given ? *given : broadcast(unsqueeze(iota(back.graph(), sources.size(0)), 1), sources.shape());
  const SparseProduct transposed{back.incoming(), flatten(targets), flatten(sources),
                                 weights ? std::optional(flatten(*weights)) : std::nullopt};
  back.contribute(0, transposed.add_node(x.size(0)));
  if (!weights) return;
  const Value terms = SparseProduct::rows_at(back.incoming(), targets) * SparseProduct::rows_at(x, sources);
  back.contribute(operands.size() - 1, squeeze(sum(terms, {-1}), {-1}));
}

void fourier_rule(const Backward& back) {
  const Complex gradient =
      fourier(parts_of(back.incoming()), back.axis(), back.attributes().dim("size"), back.input(0).size(back.axis()),
              -back.attributes().integer("sign"), back.input_count() == 1);
  back.contribute(0, gradient.real);
  if (gradient.imaginary) back.contribute(1, *gradient.imaginary);
}

void solve_rule(const Backward& back) {
  const std::string& triangle = back.attributes().text("triangle");
  const auto without_pivots = [&](Value both) { return slice(both, -1, 0, back.input(1).size(-1)); };
  const Value g = solve(transpose(back.input(0)), without_pivots(back.incoming()),
                        triangle.empty() ? "" : (triangle == "upper" ? "lower" : "upper"))
                      .x;
  back.contribute(0, only_triangle(-matmul(g, transpose(without_pivots(back.result()))), triangle));
  back.contribute(1, g);
}

// One triangle is read, but as in PyTorch the gradient is symmetric.
void cholesky_rule(const Backward& back) {
  const Value upper = transpose(back.result());
  const Value product = matmul(upper, only_triangle(back.incoming(), "lower"));
  const Value mirrored = where(offsets_from_diagonal(product) <= 0, product, transpose(product)) * 0.5;
  back.contribute(0, solve(upper, transpose(solve(upper, mirrored, "upper").x), "upper").x);
}

// The determinant times the transposed inverse, in which the stand-in for a pivot of zero cancels.
void determinant_rule(const Backward& back) {
  const auto wide = [](Value x, int64_t index) { return unsqueeze(cast(slice(x, -1, index, 1), DType::Float64), -1); };
  const Value a = transpose(cast(back.input(0), DType::Float64));
  const auto [inverse, pivots] = solve(a, identity_like(a));
  const Value first = wide(back.result(), 0);
  if (back.attributes().flag("log")) return back.contribute(0, inverse * (wide(back.incoming(), 1) / abs(first)));
  const Value nudged = reduce(Op::Prod, where(equal(pivots, 0), kLeastPivot, pivots), {-2});
  back.contribute(0, inverse * (wide(back.incoming(), 0) * binary(Op::Overwrite, first, nudged)));
}

void distances_rule(const Backward& back) {
  const Value a = back.input(0);
  Value y = back.result();
  Value g = back.incoming();
  if (back.attributes().real("p") == 2) g = where(equal(y, 0), 0, g / y);
  if (back.attributes().real("p") <= 2) y = g;  // only the largest difference is found by its distance
  const auto gradient = [&](Value of, Value others, Value factors, Value distances) {
    return back.graph().add(Op::DistancesGrad, {of, others, factors, distances}, back.attributes());
  };
  if (back.input_count() == 1) {
    const Value numbers = pair_numbers(back.graph(), a.size(0));
    const auto square = [&](Value pairs) { return transpose(take(pad(pairs, {0}, {1}, 0), numbers, 0)); };
    return back.contribute(0, gradient(a, a, square(g), square(y)));
  }
  back.contribute(0, gradient(a, back.input(1), g, y));
  back.contribute(1, gradient(back.input(1), a, transpose(g), transpose(y)));
}

}  // namespace

GradientRule data_gradient(Op op) {
  switch (op) {
    case Op::Resize: return resampling_rule<Op::ResizeGrad>;
    case Op::ResizeGrad: return resampling_gradient_rule<Op::Resize>;
    case Op::EdgePad: return resampling_rule<Op::EdgePadGrad>;
    case Op::EdgePadGrad: return resampling_gradient_rule<Op::EdgePad>;
    case Op::Sample: return sample_rule;
    case Op::SampleGrad: return sample_gradient_rule;
    case Op::Unfold: return unfold_rule;
    case Op::Fold: return fold_rule;
    case Op::SparseMatMul: return sparse_product_rule;
    case Op::Fourier: return fourier_rule;
    case Op::Solve: return solve_rule;
    case Op::Cholesky: return cholesky_rule;
    case Op::Determinant: return determinant_rule;
    case Op::Distances: return distances_rule;
    default: return nullptr;
  }
}

}  // namespace kiln
