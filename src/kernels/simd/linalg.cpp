// The inner loops of factorisations, small products, distances and box overlaps.
#include "kernels/simd/numbers.h"
#include "kernels/simd/table.h"
#include "kernels/simd/vector_runs.h"

namespace kiln::kernels::KILN_ISA {
namespace {

template <class V>
KILN_INLINE V vector_at(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
KILN_INLINE void store_vector(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class V, int kRows, int kVectors, class Real>
KILN_INLINE void update_tile(const MatrixUpdate<Real>& job, int64_t row, int64_t column) {
  constexpr int64_t kWidth = sizeof(V) / sizeof(Real);
  V sums[kRows][kVectors] = {};
  const Real* a = job.a.first + row * job.a.row_stride;
  const Real* b = job.b + column;
  for (int64_t k = 0; k < job.depth; ++k, a += job.a.column_stride, b += job.stride) {
    KILN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      KILN_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] += a[i * job.a.row_stride] * vector_at<V>(b + j * kWidth);
    }
  }
  KILN_UNROLL
  for (int i = 0; i < kRows; ++i) {
    KILN_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      Real* c = job.c + (row + i) * job.stride + column + j * kWidth;
      store_vector(c, vector_at<V>(c) - sums[i][j]);
    }
  }
}

template <class V, class Real>
void update(const MatrixUpdate<Real>& request) {
  constexpr int64_t kWidth = sizeof(V) / sizeof(Real);
  constexpr int kRows = 4;
  const MatrixUpdate<Real> job = request;
  const int64_t tiled_rows = job.rows / kRows * kRows;
  int64_t column = 0;
  for (; tiled_rows > 0 && column + 2 * kWidth <= job.columns; column += 2 * kWidth) {
    for (int64_t row = 0; row < tiled_rows; row += kRows) update_tile<V, kRows, 2>(job, row, column);
  }
  for (int64_t row = 0; column < job.columns && row < tiled_rows; row += kRows)
    update_tile<V, kRows, 1>(job, row, column);
  for (int64_t row = tiled_rows; row < job.rows; ++row) {
    for (column = 0; column + 4 * kWidth <= job.columns; column += 4 * kWidth) update_tile<V, 1, 4>(job, row, column);
    for (; column < job.columns; column += kWidth) update_tile<V, 1, 1>(job, row, column);
  }
}

template <class V, class Real>
void eliminate(const Elimination<Real>& request) {
  constexpr int64_t kWidth = sizeof(V) / sizeof(Real);
  const Elimination<Real> job = request;
  const int64_t own = job.pivot_column / kWidth * kWidth;
  const Real pivot = job.pivot_row[job.pivot_column];
  V places{};
  KILN_UNROLL
  for (int i = 0; i < kWidth; ++i) places[i] = static_cast<Real>(i);
  places -= static_cast<Real>(job.pivot_column - own);
  Real* row = job.pivot_row;
  for (int64_t i = 0; i < job.rows; ++i) {
    row += job.stride;
    const Real multiplier = row[job.pivot_column] / pivot;
    const auto reduced = [&](int64_t at) {
      return vector_at<V>(row + at) - multiplier * vector_at<V>(job.pivot_row + at);
    };
    for (int64_t at = own + kWidth; at < job.columns; at += kWidth) store_vector(row + at, reduced(at));
    store_vector(row + own, places > 0 ? reduced(own) : (places < 0 ? vector_at<V>(row + own) : multiplier - V{}));
  }
}

template <class V, class Real>
void divide(Real* row, int64_t count, Real divisor) {
  for (int64_t at = 0; at < count; at += sizeof(V) / sizeof(Real))
    store_vector(row + at, vector_at<V>(row + at) / divisor);
}

template <class V, class Real>
constexpr FactorKernels<Real> kFactorKernels{update<V, Real>, eliminate<V, Real>, divide<V, Real>};

void multiply_lanes(const LaneProduct& request) {
  const LaneProduct job = request;
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t column = 0; column < job.columns; ++column) {
      const float* a = job.a.first + row * job.a.row_stride;
      const float* b = job.b.first + column * job.b.column_stride;
      Vec sum{};
      for (int64_t k = 0; k < job.depth; ++k) sum += load(a + k * job.a.column_stride) * load(b + k * job.b.row_stride);
      store(job.c + (row * job.columns + column) * kLanes, sum);
    }
  }
}

// Magnitudes are ordered as their bits are, with NaN above infinity.
KILN_INLINE Vec larger_magnitude(Vec a, Vec b) { return from_bits(bits_of(a) > bits_of(b) ? bits_of(a) : bits_of(b)); }

template <Norm kNorm>
void distances_by(const DistanceRow job) {
  for_each_run_of_vectors(job.columns, [&]<int kCount>(Vectors<kCount>, int64_t first,
                                                       Part part) __attribute__((always_inline)) {
    Vec totals[kCount] = {};
    for (int64_t k = 0; k < job.depth; ++k) {
      KILN_UNROLL
      for (int64_t i = 0; i < kCount; ++i) {
        const Vec difference = job.point[k] - part.load(job.others.first + k * job.others.stride + first + i * kLanes);
        if constexpr (kNorm == Norm::One) totals[i] += magnitude(difference);
        if constexpr (kNorm == Norm::Two) totals[i] += difference * difference;
        if constexpr (kNorm == Norm::Infinity) totals[i] = larger_magnitude(totals[i], magnitude(difference));
      }
    }
    KILN_UNROLL
    for (int64_t i = 0; i < kCount; ++i)
      part.store(job.distances + first + i * kLanes, kNorm == Norm::Two ? square_root(totals[i]) : totals[i]);
  });
}

void distance_row(const DistanceRow& job) {
  if (job.norm == Norm::One) return distances_by<Norm::One>(job);
  job.norm == Norm::Two ? distances_by<Norm::Two>(job) : distances_by<Norm::Infinity>(job);
}

template <Norm kNorm>
void distance_gradient_by(const DistanceGradientRow job) {
  for_each_run_of_vectors(
      job.columns, [&]<int kCount>(Vectors<kCount>, int64_t first, Part part) __attribute__((always_inline)) {
        Vec totals[kCount] = {};
        for (int64_t k = 0; k < job.depth; ++k) {
          KILN_UNROLL
          for (int64_t i = 0; i < kCount; ++i) {
            const int64_t column = first + i * kLanes;
            const Vec difference = part.load(job.points + column) - job.others.first[k * job.others.stride];
            const Vec factor = part.load(job.factors + k * job.stride + column);
            Ints counts = difference != 0;
            if constexpr (kNorm == Norm::Infinity)
              counts &= magnitude(difference) == part.load(job.distances + k * job.stride + column);
            totals[i] += kNorm == Norm::Two ? factor * difference
                                            : from_bits((bits_of(factor) ^ (bits_of(difference) & INT32_MIN)) & counts);
          }
        }
        KILN_UNROLL
        for (int64_t i = 0; i < kCount; ++i) part.store(job.gradient + first + i * kLanes, totals[i]);
      });
}

void distance_gradient_row(const DistanceGradientRow& job) {
  if (job.norm == Norm::One) return distance_gradient_by<Norm::One>(job);
  job.norm == Norm::Two ? distance_gradient_by<Norm::Two>(job) : distance_gradient_by<Norm::Infinity>(job);
}

bool overlaps_any(const float* box, Rows<const float> others, int64_t count, float threshold) {
  constexpr int64_t kBetweenChecks = 8 * int64_t{kLanes};
  for (int64_t first = 0; first < count; first += kBetweenChecks) {
    Vec hits{};
    for_each_part(smaller(kBetweenChecks, count - first), [&](int64_t i, Part part) __attribute__((always_inline)) {
      const auto other = [&](int row) { return part.load(others.first + row * others.stride + first + i); };
      const auto shared = [&](int axis) {
        const Vec length = at_most(other(axis + 2), splat(box[axis + 2])) - at_least(other(axis), splat(box[axis]));
        return at_least(Vec{}, length);
      };
      const Vec overlap = shared(0) * shared(1);
      hits += part.keep(overlap / (other(4) + box[4] - overlap) > threshold ? splat(1) : Vec{}, 0);
    });
    if (sum_of_lanes(hits) > 0) return true;
  }
  return false;
}

constexpr LinalgKernels kKernels{kFactorKernels<Vec, float>,
                                 kFactorKernels<Doubles, double>,
                                 multiply_lanes,
                                 distance_row,
                                 distance_gradient_row,
                                 overlaps_any};

}  // namespace

void add_linalg_kernels(Microkernels& table) { table.linalg = &kKernels; }

}  // namespace kiln::kernels::KILN_ISA
