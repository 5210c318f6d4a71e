#include "ir/linalg.h"

#include <cmath>

#include "ir/builder.h"
#include "ir/control.h"

namespace kiln {
namespace {

using rules::expect;

// A fixed and modest number of rounds is written out, which every target can run.
std::vector<Value> for_each_column(std::vector<Value> carried, const Dim& columns, const LoopStep& step) {
  constexpr int64_t kMostUnrolled = 512;
  if (!columns.is_constant() || columns.constant() > kMostUnrolled)
    return repeat(columns, carried, std::ssize(carried), step);
  for (int64_t round = 0; round < columns.constant(); ++round)
    carried = step(scalar(carried[0].graph(), DType::Int64, Dim(round)), carried);
  return carried;
}

Shape with_last(Shape shape, const Dim& size) {
  shape.back() = size;
  return shape;
}

Type square_matrices(const Signature& node) {
  const Shape& shape = node[0].shape;
  expect(node[0].rank() >= 2 && may_equal(shape.back(), shape[shape.size() - 2]), "it needs square matrices");
  return {rules::common_floating_dtype(node), shape};
}

Dim pairs_among(const Dim& rows) { return floor_divide(rows * (rows - 1), 2); }

// Each row of `a` less each row of `b`.
Value differences(Value a, Value b) { return unsqueeze(a, -2) - unsqueeze(b, -3); }

}  // namespace

Solution solve(Value a, Value b, const std::string& triangle) {
  const Value both = a.graph().add(Op::Solve, {a, b}, {{"triangle", triangle}});
  return {slice(both, -1, 0, b.size(-1)), detach(slice(both, -1, b.size(-1), 1))};
}

Value offsets_from_diagonal(Value a) { return iota(a.graph(), a.size(-1)) - unsqueeze(iota(a.graph(), a.size(-1)), 1); }

Value identity_like(Value a) { return broadcast(cast(equal(offsets_from_diagonal(a), 0), a.dtype()), a.shape()); }

Value only_triangle(Value a, const std::string& triangle) {
  if (triangle.empty()) return a;
  return where(triangle == "upper" ? offsets_from_diagonal(a) >= 0 : offsets_from_diagonal(a) <= 0, a, 0);
}

Value pair_numbers(Graph& graph, const Dim& rows) {
  const Value column = iota(graph, rows);
  const Value row = unsqueeze(column, 1);
  const Value starts = column * ((2 * rows - 3) - column) / 2 - 1;
  return where(row < column, unsqueeze(starts, 1) + column, where(column < row, starts + row, pairs_among(rows)));
}

Value pair_places(Graph& graph, const Dim& rows) {
  const Value column = iota(graph, rows);
  const Value row = unsqueeze(column, 1);
  const Value places = put(full(graph, {DType::Int64, {pairs_among(rows) + 1}}, 0), pair_numbers(graph, rows),
                           minimum(row, column) * rows + maximum(row, column), 0, false);
  return slice(places, 0, 0, pairs_among(rows));
}

Type rules::solve(const Signature& node) {
  const std::string& triangle = node.attributes.text("triangle");
  expect(triangle.empty() || triangle == "upper" || triangle == "lower", "the triangle is '{}'", triangle);
  const Type a = square_matrices(node);
  expect_shape(node[1].shape, with_last(a.shape, node[1].shape.back()));
  return {a.dtype, with_last(node[1].shape, node[1].shape.back() + 1)};
}

Type rules::cholesky(const Signature& node) { return square_matrices(node); }

Type rules::determinant(const Signature& node) {
  const Type a = square_matrices(node);
  return {a.dtype, with_last(a.shape.without_last(1), node.attributes.flag("log") ? 2 : 1)};
}

Type rules::distances(const Signature& node) {
  const double power = node.attributes.real("p");
  expect(power == 1 || power == 2 || power == HUGE_VAL, "p is {}", power);
  const Shape& a = node[0].shape;
  expect(node.operands.size() == 1 ? a.size() == 2 : a.size() >= 2, "it needs rows");
  if (node.operands.size() == 1) return {common_floating_dtype(node), {pairs_among(a[0])}};
  const Dim& others = node[1].shape[a.size() - 2];
  expect_shape(node[1].shape, with_last(a.without_last(1), a.back()).with_before_last(1, others));
  return {common_floating_dtype(node), with_last(a, others)};
}

Type rules::distances_grad(const Signature& node) {
  const Shape shape = distances({node.operands.first(2), node.attributes}).shape;
  expect_shape(node[2].shape, shape);
  expect_shape(node[3].shape, shape);
  return {common_dtype(node), node[0].shape};
}

// Gauss-Jordan elimination with partial pivoting, one column a round.
Value expansions::solve(std::span<const Value> operands, const Attributes& attributes) {
  const Value a = only_triangle(widened(operands[0]), attributes.text("triangle"));
  const Value b = widened(operands[1]);
  const Dim size = a.size(-1);
  const Value ones = full(a.graph(), {a.dtype(), with_last(a.shape(), 1)}, 1);
  const std::vector<Value> done =
      for_each_column({concat({a, b}, -1), ones}, size, [&](Value round, std::span<const Value> given) {
        const Value rows = unsqueeze(iota(round.graph(), size), 1);
        const auto column_of = [&](Value x) { return take(x, flatten(round), -1); };
        Value best = round;
        Value system = given[0];
        if (attributes.text("triangle").empty()) {
          best = along(Op::ArgMax, where(rows >= round, abs(column_of(system)), -1), -2);
          const Value exchange = where(equal(rows, round), best, where(equal(rows, best), round, rows));
          system = gather(system, broadcast(exchange, system.shape()), -2);
        }
        const Value row = take(system, flatten(round), -2);
        const Value pivot = column_of(row);
        const Value unit = row / where(equal(pivot, 0), kLeastPivot, pivot);
        return std::vector{where(equal(rows, round), unit, system - column_of(system) * unit),
                           where(equal(rows, round), where(equal(best, round), pivot, -pivot), given[1])};
      });
  return cast(concat({slice(done[0], -1, size, b.size(-1)), done[1]}, -1), operands[0].dtype());
}

// Each round takes one column's outer product away.
Value expansions::cholesky(std::span<const Value> operands, const Attributes& /*attributes*/) {
  const Value a = widened(operands[0]);
  const Dim size = a.size(-1);
  const std::vector<Value> done =
      for_each_column({a, full_like(a, 0)}, size, [&](Value round, std::span<const Value> given) {
        const Value counting = iota(round.graph(), size);
        const Value whole = take(given[0], flatten(round), -1);
        const Value column = where(unsqueeze(counting, 1) >= round, whole, 0) * rsqrt(take(whole, flatten(round), -2));
        return std::vector{given[0] - column * transpose(column), where(equal(counting, round), column, given[1])};
      });
  return cast(done[1], operands[0].dtype());
}

Value expansions::determinant(std::span<const Value> operands, const Attributes& attributes) {
  const Value a = cast(operands[0], DType::Float64);
  const Value pivots = squeeze(kiln::solve(a, slice(a, -1, 0, 0)).pivots, {-1});
  return cast(attributes.flag("log") ? concat({reduce(Op::Prod, sign(pivots), {-1}), sum(log(abs(pivots)), {-1})}, -1)
                                     : reduce(Op::Prod, pivots, {-1}),
              operands[0].dtype());
}

Value expansions::distances(std::span<const Value> operands, const Attributes& attributes) {
  const Value a = widened(operands[0]);
  const double power = attributes.real("p");
  Value terms = differences(a, widened(operands.back()));
  if (operands.size() == 1) {
    const Value places = pair_places(a.graph(), a.size(0));
    const Dim rows = max(a.size(0), 1);
    terms = take(a, places / rows, 0) - take(a, binary(Op::Rem, places, rows), 0);
  }
  const Op op = power == HUGE_VAL && a.size(-1) != 0 ? Op::Max : Op::Sum;
  const Value total = squeeze(reduce(op, power == 2 ? terms * terms : abs(terms), {-1}), {-1});
  return cast(power == 2 ? sqrt(total) : total, operands[0].dtype());
}

Value expansions::distances_grad(std::span<const Value> operands, const Attributes& attributes) {
  const double power = attributes.real("p");
  const Value terms = differences(widened(operands[0]), widened(operands[1]));
  Value slopes = power == 2 ? terms : sign(terms);
  if (power == HUGE_VAL)
    slopes = where(equal(cast(abs(terms), operands[3].dtype()), unsqueeze(operands[3], -1)), slopes, 0);
  return cast(squeeze(sum(slopes * unsqueeze(widened(operands[2]), -1), {-2}), {-2}), operands[0].dtype());
}

}  // namespace kiln
