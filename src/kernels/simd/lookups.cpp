// Sums and writes of rows at indices, and picks of columns.
#include "kernels/simd/table.h"
#include "kernels/simd/vector_runs.h"

namespace kiln::kernels::KILN_ISA {
namespace {

constexpr int64_t kRowsAhead = 12;

bool are_below(const int64_t* indices, int64_t count, int64_t extent) {
  uint64_t signs = 0;
  for (int64_t i = 0; i < count; ++i) signs |= indices[i] | (static_cast<uint64_t>(extent - 1) - indices[i]);
  return signs >> 63 == 0;
}

void sparse_column(const SparseRows& job) {
  for (int64_t row = 0; row < job.rows; ++row) {
    float sum = job.zero;
    for (int64_t k = job.starts[row]; k < job.starts[row + 1]; ++k) {
      if (job.indices[k] < 0) continue;
      sum += (job.weights != nullptr ? job.weights[k] : 1) * job.x.first[job.indices[k] * job.x.stride];
    }
    job.y.first[row * job.y.stride] = sum;
  }
}

template <bool kIsFar, bool kKeepsLargest = false>
void sparse_vectors(const SparseRows job) {
  const int64_t last = job.starts[job.rows] - 1;
  for (int64_t row = 0; row < job.rows; ++row) {
    const int64_t begin = job.starts[row];
    const int64_t end = job.starts[row + 1];
    float* y = job.y.first + row * job.y.stride;
    for_each_run_of_vectors(
        job.columns, [&]<int kCount>(Vectors<kCount>, int64_t first, Part part) __attribute__((always_inline)) {
          Vec sums[kCount];
          KILN_UNROLL
          for (Vec& sum : sums) sum = splat(job.zero);
          for (int64_t k = begin; k < end; ++k) {
            if constexpr (kIsFar) {
              const float* ahead = job.x.first + job.indices[smaller(k + kRowsAhead, last)] * job.x.stride + first;
              KILN_UNROLL
              for (int at = 0; at < kCount * kLanes; at += kMaxLanes) __builtin_prefetch(ahead + at);
            }
            if (job.indices[k] < 0) continue;
            const float* x = job.x.first + job.indices[k] * job.x.stride + first;
            const Vec weight = splat(job.weights != nullptr ? job.weights[k] : 1);
            KILN_UNROLL
            for (int64_t i = 0; i < kCount; ++i) {
              const Vec term = weight * part.load(x + i * kLanes);
              sums[i] = kKeepsLargest ? maximum(sums[i], term) : sums[i] + term;
            }
          }
          KILN_UNROLL
          for (int64_t i = 0; i < kCount; ++i) part.store(y + first + i * kLanes, sums[i]);
        });
  }
}

void sparse_rows(const SparseRows& job) {
  if (job.keeps_largest) return sparse_vectors<true, true>(job);
  if (job.columns == 1) return sparse_column(job);
  job.is_far ? sparse_vectors<true>(job) : sparse_vectors<false>(job);
}

void scatter_row(ScatterOp op, const float* arriving, int64_t count, float* row) {
  const auto each = [&](auto combine) {
    for_each_part(count, [&](int64_t i, Part part) {
      part.store(row + i, combine(part.load(row + i), part.load(arriving + i)));
    });
  };
  // A tie keeps the old element, and so the sign of its zero.
  switch (op) {
    case ScatterOp::Replace: return each([](Vec, Vec fresh) { return fresh; });
    case ScatterOp::Add: return each([](Vec old, Vec fresh) { return old + fresh; });
    case ScatterOp::Multiply: return each([](Vec old, Vec fresh) { return old * fresh; });
    case ScatterOp::Max: return each([](Vec old, Vec fresh) { return maximum(old, fresh); });
    case ScatterOp::Min: return each([](Vec old, Vec fresh) { return minimum(old, fresh); });
  }
}

void select_columns(const ColumnSelection& request) {
  const ColumnSelection job = request;
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* x = row_at(job.x, row);
    float* y = row_at(job.y, row);
    for (int64_t vector = 0; vector * kLanes < job.columns; ++vector) {
      const int32_t* picks = job.picks + vector * kLanes;
      float* to = y + smaller(vector * kLanes, job.columns - kLanes);
      if (job.windows[vector] >= 0) {
        store(to, pick_lanes(load(x + job.windows[vector]), load_ints(picks)));
      } else {
        for (int lane = 0; lane < kLanes; ++lane) to[lane] = x[picks[lane]];
      }
    }
  }
}

void add_block(const BlockSum& request) {
  const BlockSum job = request;
  const bool is_contiguous = job.from.column_stride == 1 && job.to.column_stride == 1;
  for (int64_t row = 0; row < job.rows; ++row) {
    const float* from = job.from.first + row * job.from.row_stride;
    float* to = job.to.first + row * job.to.row_stride;
    int64_t i = 0;
    for (; is_contiguous && i + kLanes <= job.columns; i += kLanes) store(to + i, load(to + i) + load(from + i));
    for (; i < job.columns; i = opaque(i + 1)) to[i * job.to.column_stride] += from[i * job.from.column_stride];
  }
}

constexpr LookupKernels kKernels{are_below, sparse_rows, scatter_row, select_columns, add_block};

}  // namespace

void add_lookup_kernels(Microkernels& table) { table.lookups = &kKernels; }

}  // namespace kiln::kernels::KILN_ISA
