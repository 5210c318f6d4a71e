// Distances between rows, and linear systems.
#include "ir/linalg.h"

#include <algorithm>
#include <cmath>

#include "import/rules.h"

namespace kiln::aten {
namespace {

// With the leading axes that it and `other` broadcast to.
Value with_batch_of(Value x, Value other) {
  Shape shape = broadcast_shapes(x.shape().without_last(2), other.shape().without_last(2));
  shape.insert(shape.end(), {x.size(-2), x.size(-1)});
  return broadcast(x, shape);
}

bool has_operator(double power) { return power == 1 || power == 2 || power == HUGE_VAL; }

Value distances(Value a, Value b, double power) {
  if (has_operator(power))
    return a.graph().add(Op::Distances, {with_batch_of(a, b), with_batch_of(b, a)}, {{"p", power}});
  return squeeze(absolute_power_sum(unsqueeze(a, -2) - unsqueeze(b, -3), power, {-1}), {-1});
}

// As in PyTorch, many Euclidean distances come from a matrix product, unless the caller says otherwise.
Results distances_between(const AtenCall& call) {
  enum Mode : uint8_t { ProductIfMany, Product, NoProduct };
  constexpr double kFewRows = 25;
  const Value a = call.tensor("x1");
  const Value b = call.tensor("x2");
  const double power = call.real_or("p", 2);
  const int64_t mode = call.integer_or("compute_mode", ProductIfMany);
  const bool many = a.size(-2).bounds().min > kFewRows || b.size(-2).bounds().min > kFewRows;
  if (power != 2 || mode == NoProduct || (mode == ProductIfMany && !many)) return distances(a, b, power);
  const Value squares = sum(a * a, {-1}) - 2 * matmul(a, transpose(b)) + transpose(sum(b * b, {-1}));
  return where(squares <= 0, 0, sqrt(where(squares <= 0, 1, squares)));
}

Results distances_within(const AtenCall& call) {
  const Value x = call.self();
  const double power = call.real_or("p", 2);
  return reshape(has_operator(power) ? x.graph().add(Op::Distances, {x}, {{"p", power}})
                                     : take(flatten(distances(x, x, power)), pair_places(x.graph(), x.size(0)), 0),
                 call.result_type().shape);
}

// One matrix for many right-hand sides is factorised once, with them side by side.
Value solution_of(Value a, Value b, const std::string& triangle = "") {
  b = with_batch_of(b, a);
  if (b.rank() > 2 && product(a.shape().without_last(2)) == 1) {
    const Value rows = transpose(b, 0, -2);
    const Value columns = reshape(rows, {rows.size(0), product(rows.shape().without_first(1))});
    return transpose(reshape(solution_of(reshape(a, {a.size(-2), a.size(-1)}), columns, triangle), rows.shape()), 0,
                     -2);
  }
  const Solution solution = solve(with_batch_of(a, b), b, triangle);
  require_true(not_equal(solution.pivots, 0), "A matrix is singular");
  return solution.x;
}

// The `_ex` forms add PyTorch's own factors, and last whether each matrix failed. Here that refuses the call instead.
Results with_status(const AtenCall& call, Value result) {
  call.ignore({"check_errors"});
  std::vector<Value> results(call.result_count());
  results.at(results.size() - 1) = full(call.graph(), call.result_type(results.size() - 1), 0);
  results.front() = result;
  return results;
}

Results inverse(const AtenCall& call) {
  return with_status(call, solution_of(call.self(), identity_like(call.self())));
}

Value solution_on_side(const AtenCall& call, Value a, Value b) {
  return call.flag_or("left", true) ? solution_of(a, b) : transpose(solution_of(transpose(a), transpose(b)));
}

Results solve_system(const AtenCall& call) {
  const Value a = call.tensor("A");
  const Value b = call.tensor("B");
  const bool is_vector = b.rank() == 1 || b.shape() == a.shape().without_last(1);
  return with_status(
      call, is_vector ? squeeze(solution_on_side(call, a, unsqueeze(b, -1)), {-1}) : solution_on_side(call, a, b));
}

Results solve_triangular(const AtenCall& call) {
  Value a = call.self();
  if (call.flag_or("unitriangular", false)) a = where(equal(offsets_from_diagonal(a), 0), 1, a);
  const bool upper = call.flag_or("upper", false);
  if (call.flag_or("left", true)) return solution_of(a, call.tensor("B"), upper ? "upper" : "lower");
  return transpose(solution_of(transpose(a), transpose(call.tensor("B")), upper ? "lower" : "upper"));
}

Results cholesky(const AtenCall& call) {
  const bool upper = call.flag_or("upper", false);
  const Value lower = unary(Op::Cholesky, upper ? transpose(call.self()) : call.self());
  // A NaN reaches the last pivot.
  const Value last = slice(lower, -2, max(lower.size(-2) - 1, 0), min(lower.size(-2), 1));
  require_true(equal(last, last), "A matrix is not positive definite");
  return with_status(call, upper ? transpose(lower) : lower);
}

// PyTorch's own factors, which follow, are withheld.
template <bool kLog>
Results determinant(const AtenCall& call) {
  const Value parts = call.graph().add(Op::Determinant, {call.self()}, {{"log", flag(kLog)}});
  std::vector<Value> results(call.result_count());
  for (int64_t i = 0; i < (kLog ? 2 : 1); ++i) results.at(i) = as_recorded(call, slice(parts, -1, i, 1), i);
  return results;
}

constexpr ImportRule kLinalgRules[] = {
    in_float32("cdist _cdist_forward _euclidean_dist", distances_between),
    in_float32("pdist _pdist_forward", distances_within),
    {"linalg_inv linalg_inv_ex inverse", inverse},
    {"linalg_solve linalg_solve_ex _linalg_solve_ex", solve_system},
    {"linalg_solve_triangular", solve_triangular},
    {"linalg_cholesky linalg_cholesky_ex", cholesky},
    {"linalg_det det _linalg_det", determinant<false>},
    {"linalg_slogdet _linalg_slogdet", determinant<true>},
};

}  // namespace

Rules linalg_rules() { return kLinalgRules; }

}  // namespace kiln::aten
