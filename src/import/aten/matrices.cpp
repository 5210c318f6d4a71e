// Distances between rows, and small linear systems.
#include <algorithm>

#include "import/rules.h"

namespace kiln::aten {
namespace {

Value distances(Value differences, double power) { return squeeze(absolute_power_sum(differences, power, {-1}), {-1}); }

// As in PyTorch, many Euclidean distances come from a matrix product, unless the caller says otherwise.
Results distances_between(const AtenCall& call) {
  enum Mode : uint8_t { ProductIfMany, Product, NoProduct };
  constexpr double kFewRows = 25;
  const Value a = call.tensor("x1");
  const Value b = call.tensor("x2");
  const double power = call.real_or("p", 2);
  const int64_t mode = call.integer_or("compute_mode", ProductIfMany);
  const bool many = a.size(-2).bounds().min > kFewRows || b.size(-2).bounds().min > kFewRows;
  if (power != 2 || mode == NoProduct || (mode == ProductIfMany && !many))
    return distances(unsqueeze(a, -2) - unsqueeze(b, -3), power);
  const Value squares = sum(a * a, {-1}) - 2 * matmul(a, transpose(b)) + transpose(sum(b * b, {-1}));
  return where(squares <= 0, 0, sqrt(where(squares <= 0, 1, squares)));
}

Results distances_within(const AtenCall& call) {
  const Value x = call.self();
  const Value counting = iota(x.graph(), x.size(0));
  const Value pairs = positions_of_true(unsqueeze(counting, 1) < counting, call.result_type().shape.at(0));
  const Dim rows = max(x.size(0), 1);
  return distances(take(x, pairs / rows, 0) - take(x, binary(Op::Rem, pairs, rows), 0), call.real_or("p", 2));
}

// A singular matrix's determinant has the gradient of its neighbours'.
Value nudged(Value pivots) { return where(equal(pivots, 0), pivots + 1e-30, pivots); }

struct Elimination {
  Value solution;
  /// With the sign of each exchange of rows, so that their product is the determinant.
  Value pivots;
};

// Gauss-Jordan elimination with partial pivoting, one column a round.
Elimination eliminate(Value a, Value b) {
  const Dim size = a.size(-1);
  const std::vector<Value> results =
      repeat_or_unroll(size, {concat({a, b}, -1)}, 1, [&](Value round, std::span<const Value> given) {
        const Value rows = unsqueeze(iota(round.graph(), size), 1);
        const auto column_of = [&](Value x) { return take(x, flatten(round), -1); };
        const Value best = along(Op::ArgMax, where(rows >= round, abs(column_of(given[0])), -1), -2);
        const Value exchange = where(equal(rows, round), best, where(equal(rows, best), round, rows));
        const Value system = gather(given[0], broadcast(exchange, given[0].shape()), -2);
        const Value row = take(system, flatten(round), -2);
        const Value pivot = column_of(row);
        const Value unit = row / nudged(pivot);
        return std::vector{where(equal(rows, round), unit, system - column_of(system) * unit),
                           squeeze(where(equal(best, round), pivot, -pivot), {-2, -1})};
      });
  return {slice(results[0], -1, size, b.size(-1)), results[1]};
}

Value solution_of(Value a, Value b) {
  Shape shape = matmul(a, b).shape();
  b = broadcast(b, shape);
  shape.back() = a.size(-1);
  const Elimination done = eliminate(broadcast(a, shape), b);
  require_true(not_equal(done.pivots, 0), "A matrix is singular");
  return done.solution;
}

Results inverse(const AtenCall& call) {
  call.ignore({"check_errors"});
  const Value counting = iota(call.graph(), call.self().size(-1));
  std::vector results{solution_of(call.self(), cast(equal(unsqueeze(counting, 1), counting), call.dtype()))};
  if (call.result_count() > 1) results.push_back(full(call.graph(), call.result_type(1), 0));  // no matrix failed
  return results;
}

Results solve(const AtenCall& call) {
  const Value a = call.tensor("A");
  const Value b = call.tensor("B");
  if (!call.flag_or("left", true)) return transpose(solution_of(transpose(a), transpose(b)));
  const bool is_vector = b.rank() == 1 || b.shape() == Shape(a.shape().begin(), a.shape().end() - 1);
  return is_vector ? squeeze(solution_of(a, unsqueeze(b, -1)), {-1}) : solution_of(a, b);
}

Results determinant(const AtenCall& call) {
  const Value a = cast(call.self(), DType::Float64);
  const Value pivots = eliminate(a, slice(a, -1, 0, 0)).pivots;
  return as_recorded(call, binary(Op::Overwrite, reduce(Op::Prod, nudged(pivots), {0}), reduce(Op::Prod, pivots, {0})));
}

constexpr ImportRule kRules[] = {
    {"cdist _cdist_forward _euclidean_dist", distances_between},
    {"pdist _pdist_forward", distances_within},
    {"linalg_inv linalg_inv_ex inverse", inverse},
    {"linalg_solve", solve},
    {"linalg_det det", determinant},
};

}  // namespace

Rules matrix_rules() { return kRules; }

}  // namespace kiln::aten
