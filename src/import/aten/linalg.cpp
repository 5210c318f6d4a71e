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
  if (size == 0) return {b, unsqueeze(squeeze(reduce(Op::Prod, a, {-2, -1}), {-2, -1}), 0)};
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

Value offsets_from_diagonal(Value a) { return iota(a.graph(), a.size(-1)) - unsqueeze(iota(a.graph(), a.size(-1)), 1); }

// The `_ex` forms add PyTorch's own factors, and last whether each matrix failed. Here that refuses the call instead.
Results with_status(const AtenCall& call, Value result) {
  call.ignore({"check_errors"});
  std::vector<Value> results(call.result_count());
  results.at(results.size() - 1) = full(call.graph(), call.result_type(results.size() - 1), 0);
  results.front() = result;
  return results;
}

Results inverse(const AtenCall& call) {
  return with_status(call, solution_of(call.self(), cast(equal(offsets_from_diagonal(call.self()), 0), call.dtype())));
}

Value solution_on_side(const AtenCall& call, Value a, Value b) {
  return call.flag_or("left", true) ? solution_of(a, b) : transpose(solution_of(transpose(a), transpose(b)));
}

Results solve(const AtenCall& call) {
  const Value a = call.tensor("A");
  const Value b = call.tensor("B");
  const bool is_vector = b.rank() == 1 || b.shape() == a.shape().without_last(1);
  return with_status(
      call, is_vector ? squeeze(solution_on_side(call, a, unsqueeze(b, -1)), {-1}) : solution_on_side(call, a, b));
}

Results solve_triangular(const AtenCall& call) {
  const Value offsets = offsets_from_diagonal(call.self());
  Value a = where(call.flag_or("upper", false) ? offsets >= 0 : offsets <= 0, call.self(), 0);
  if (call.flag_or("unitriangular", false)) a = where(equal(offsets, 0), 1, a);
  return solution_on_side(call, a, call.tensor("B"));
}

// One triangle is read, but the gradient is symmetric. Each round takes one column's outer product away.
Results cholesky(const AtenCall& call) {
  const bool upper = call.flag_or("upper", false);
  const Value given = upper ? transpose(call.self()) : call.self();
  const Dim size = given.size(-1);
  if (size == 0) return with_status(call, given);
  const Value a = binary(Op::Overwrite, (given + transpose(given)) * 0.5,
                         where(offsets_from_diagonal(given) <= 0, given, transpose(given)));
  const Value columns = repeat_or_unroll(size, {a}, 1, [&](Value round, std::span<const Value> rest) {
    const Value whole = take(rest[0], flatten(round), -1);
    const Value column =
        where(unsqueeze(iota(round.graph(), size), 1) >= round, whole, 0) * rsqrt(take(whole, flatten(round), -2));
    return std::vector{rest[0] - column * transpose(column), column};
  })[1];
  require_true(equal(columns, columns), "A matrix is not positive definite");
  const Value lower = squeeze(transpose(columns, 0, -1), {0});
  return with_status(call, upper ? transpose(lower) : lower);
}

Value pivots_of(Value a) {
  a = cast(a, DType::Float64);
  return eliminate(a, slice(a, -1, 0, 0)).pivots;
}

Results with_factors_withheld(const AtenCall& call, std::vector<Value> results) {
  for (size_t i = 0; i < results.size(); ++i) results[i] = as_recorded(call, results[i], i);
  results.resize(call.result_count());
  return results;
}

Results determinant(const AtenCall& call) {
  const Value pivots = pivots_of(call.self());
  return with_factors_withheld(
      call, {binary(Op::Overwrite, reduce(Op::Prod, nudged(pivots), {0}), reduce(Op::Prod, pivots, {0}))});
}

Results log_determinant(const AtenCall& call) {
  const Value pivots = pivots_of(call.self());
  return with_factors_withheld(call, {reduce(Op::Prod, sign(pivots), {0}), sum(log(abs(pivots)), {0})});
}

constexpr ImportRule kRules[] = {
    in_float32("cdist _cdist_forward _euclidean_dist", distances_between),
    in_float32("pdist _pdist_forward", distances_within),
    {"linalg_inv linalg_inv_ex inverse", inverse},
    {"linalg_solve linalg_solve_ex _linalg_solve_ex", solve},
    {"linalg_solve_triangular", solve_triangular},
    {"linalg_cholesky linalg_cholesky_ex", cholesky},
    {"linalg_det det _linalg_det", determinant},
    {"linalg_slogdet _linalg_slogdet", log_determinant},
};

}  // namespace

Rules linalg_rules() { return kRules; }

}  // namespace kiln::aten
