#pragma once

#include "kernels/runtime/microkernels/operands.h"

// The vector code of factorisations, small products, distances and box overlaps.
namespace kiln::kernels {

/// `C -= A B`, where the rows of B and C are whole vectors, `stride` apart.
template <class Real>
struct MatrixUpdate {
  Pixels<const Real> a;
  const Real* b;
  Real* c;
  int64_t stride;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

/// One step of Gaussian elimination within a panel of whole vectors. In each of the `rows` after the pivot's, the
/// pivot's column becomes the multiplier, and the later columns lose that multiple of the pivot's row.
template <class Real>
struct Elimination {
  Real* pivot_row;
  int64_t stride;
  int64_t rows;
  int64_t columns;
  int64_t pivot_column;
};

template <class Real>
struct FactorKernels {
  void (*update)(const MatrixUpdate<Real>&);
  void (*eliminate)(const Elimination<Real>&);
  /// `count` is whole vectors.
  void (*divide)(Real* row, int64_t count, Real divisor);
};

/// `C = A B` for a matrix in each lane. Elements are vectors, and C is dense.
struct LaneProduct {
  Pixels<const float> a;
  Pixels<const float> b;
  float* c;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

enum class Norm : uint8_t { One, Two, Infinity };

/// The distances from one point to each of the columns of `others`.
struct DistanceRow {
  Norm norm;
  const float* point;
  Rows<const float> others;
  int64_t depth;
  int64_t columns;
  float* distances;
};

/// One coordinate of the gradient of `columns` points: the sum over `depth` others of `factors` times the slope at
/// `points - others`. That is the difference itself for the 2-norm, and its sign for the other norms, where it counts
/// for the largest only if it gives the distance. `factors` and `distances` have a row for each of the others.
struct DistanceGradientRow {
  Norm norm;
  const float* points;
  Rows<const float> others;
  const float* factors;
  const float* distances;
  int64_t stride;
  int64_t depth;
  int64_t columns;
  float* gradient;
};

struct LinalgKernels {
  FactorKernels<float> floats;
  FactorKernels<double> doubles;
  void (*multiply_lanes)(const LaneProduct&);
  void (*distance_row)(const DistanceRow&);
  void (*distance_gradient_row)(const DistanceGradientRow&);
  /// Whether a box's intersection over union with any of `count` others is above the threshold. A box is two corners
  /// and its area, and `others` has a row for each of those five.
  bool (*overlaps_any)(const float* box, Rows<const float> others, int64_t count, float threshold);
};

}  // namespace kiln::kernels
