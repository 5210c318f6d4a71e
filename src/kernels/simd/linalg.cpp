// The inner loops of factorisations, small products, distances and box overlaps.
#include "kernels/runtime/linalg_microkernels.h"
#include "kernels/simd/vector_runs.h"

namespace kiln::kernels::KILN_ISA {
namespace {

using Doubles = double __attribute__((vector_size(sizeof(Vec))));

template <class Vector>
KILN_INLINE Vector vector_at(const void* from) {
  Vector v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector>
KILN_INLINE void store_vector(void* to, Vector v) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class Vector, int kRows, int kVectors, class Real>
KILN_INLINE void update_tile(const MatrixUpdate<Real>& job, int64_t row, int64_t column) {
  constexpr int64_t kWidth = sizeof(Vector) / sizeof(Real);
  Vector sums[kRows][kVectors] = {};
  const Real* a = job.a.first + row * job.a.row_stride;
  const Real* b = job.b + column;
  for (int64_t k = 0; k < job.depth; ++k, a += job.a.column_stride, b += job.stride) {
    KILN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      KILN_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] += a[i * job.a.row_stride] * vector_at<Vector>(b + j * kWidth);
    }
  }
  KILN_UNROLL
  for (int i = 0; i < kRows; ++i) {
    KILN_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      Real* c = job.c + (row + i) * job.stride + column + j * kWidth;
      store_vector(c, vector_at<Vector>(c) - sums[i][j]);
    }
  }
}

template <class Vector, class Real>
void update(const MatrixUpdate<Real>& request) {
  constexpr int64_t kWidth = sizeof(Vector) / sizeof(Real);
  constexpr int kRows = 4;
  const MatrixUpdate<Real> job = request;
  const int64_t tiled_rows = job.rows / kRows * kRows;
  int64_t column = 0;
  for (; tiled_rows > 0 && column + 2 * kWidth <= job.columns; column += 2 * kWidth) {
    for (int64_t row = 0; row < tiled_rows; row += kRows) update_tile<Vector, kRows, 2>(job, row, column);
  }
  for (int64_t row = 0; column < job.columns && row < tiled_rows; row += kRows)
    update_tile<Vector, kRows, 1>(job, row, column);
  for (int64_t row = tiled_rows; row < job.rows; ++row) {
    for (column = 0; column + 4 * kWidth <= job.columns; column += 4 * kWidth)
      update_tile<Vector, 1, 4>(job, row, column);
    for (; column < job.columns; column += kWidth) update_tile<Vector, 1, 1>(job, row, column);
  }
}

template <class Vector, class Real>
void eliminate(const Elimination<Real>& request) {
  constexpr int64_t kWidth = sizeof(Vector) / sizeof(Real);
  const Elimination<Real> job = request;
  const int64_t own = job.pivot_column / kWidth * kWidth;
  const Real pivot = job.pivot_row[job.pivot_column];
  Vector places{};
  KILN_UNROLL
  for (int i = 0; i < kWidth; ++i) places[i] = static_cast<Real>(i);
  places -= static_cast<Real>(job.pivot_column - own);
  Real* row = job.pivot_row;
  for (int64_t i = 0; i < job.rows; ++i) {
    row += job.stride;
    const Real multiplier = row[job.pivot_column] / pivot;
    const auto reduced = [&](int64_t at) {
      return vector_at<Vector>(row + at) - multiplier * vector_at<Vector>(job.pivot_row + at);
    };
    for (int64_t at = own + kWidth; at < job.columns; at += kWidth) store_vector(row + at, reduced(at));
    store_vector(row + own,
                 places > 0 ? reduced(own) : (places < 0 ? vector_at<Vector>(row + own) : multiplier - Vector{}));
  }
}

template <class Vector, class Real>
void divide(Real* row, int64_t count, Real divisor) {
  for (int64_t at = 0; at < count; at += sizeof(Vector) / sizeof(Real))
    store_vector(row + at, vector_at<Vector>(row + at) / divisor);
}

template <class Vector, class Real>
constexpr FactorKernels<Real> kFactorKernels{update<Vector, Real>, eliminate<Vector, Real>, divide<Vector, Real>};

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

// Both sums come from one pass, about the mean of a sixteenth of the group, so that a large mean cancels first.
[[gnu::flatten]] void normalize_group(const ChannelGroup& request) {
  const ChannelGroup group = request;
  const int64_t length = group.channels * group.pixels;
  const int64_t some = (length + 15) / 16;
  float rough[1];
  sum_along(some, rough, [&](int64_t i, Part part, Vec* sums) { sums[0] += part.load(group.x + i); });
  const float origin = rough[0] / static_cast<float>(some);
  // Two halves at once, since each sum is a chain of additions that wait for one another.
  const int64_t half = length / 2;
  float totals[4];
  sum_along(half, totals, [&](int64_t i, Part part, Vec* sums) {
    KILN_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Vec centred = part.keep(part.load(group.x + side * half + i) - origin, 0);
      sums[side] += centred;
      sums[2 + side] += centred * centred;
    }
  });
  const float odd = length % 2 != 0 ? group.x[length - 1] - origin : 0;
  const float offset = (totals[0] + totals[1] + odd) / static_cast<float>(length);
  const float variance = (totals[2] + totals[3] + odd * odd) / static_cast<float>(length) - offset * offset;
  const float inverse_deviation = 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + group.epsilon);
  for (int64_t channel = 0; channel < group.channels; ++channel) {
    const float factor = inverse_deviation * group.weights[channel];
    const float* x = group.x + channel * group.pixels;
    float* y = group.y + channel * group.pixels;
    const float bias = group.biases[channel];
    for_each_vector(group.pixels, [&](int64_t i, Part part) {
      part.store(y + i, (part.load(x + i) - origin - offset) * factor + bias);
    });
  }
}

constexpr LinalgKernels kKernels{kFactorKernels<Vec, float>,
                                 kFactorKernels<Doubles, double>,
                                 multiply_lanes,
                                 distance_row,
                                 distance_gradient_row,
                                 overlaps_any,
                                 normalize_group};

}  // namespace

void add_linalg_kernels(Microkernels& table) { table.linalg = &kKernels; }

}  // namespace kiln::kernels::KILN_ISA
