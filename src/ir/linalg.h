#pragma once

#include "ir/expansions.h"
#include "ir/shape_rules.h"

// Linear systems, and distances between rows.
namespace kiln {

/// What a pivot of zero is taken for, so that a singular matrix's determinant has the gradient of its neighbours'.
constexpr double kLeastPivot = 1e-30;

struct Solution {
  Value x;
  /// [..., rows, 1], with the sign of each exchange of rows, so that their product is the determinant.
  Value pivots;
};

/// `a` and `b` have the same leading axes. If `triangle` is "upper" or "lower", only that part of `a` is read.
Solution solve(Value a, Value b, const std::string& triangle = "");

/// Each element's column less its row.
Value offsets_from_diagonal(Value a);
Value identity_like(Value a);
/// Zeros outside the "upper" or "lower" triangle, or `a` itself for neither.
Value only_triangle(Value a, const std::string& triangle);

/// The pairs of different rows come in dictionary order. For each two of `rows` rows, this is their pair's number, or
/// on the diagonal the number of pairs.
Value pair_numbers(Graph& graph, const Dim& rows);
/// For each pair, `first * rows + second`.
Value pair_places(Graph& graph, const Dim& rows);

namespace rules {
Rule solve, cholesky, determinant, distances, distances_grad;
}

namespace expansions {
Expansion solve, cholesky, determinant, distances, distances_grad;
}

}  // namespace kiln
