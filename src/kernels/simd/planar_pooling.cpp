// Pooling over one channel and the way back through it, with a vector running along the row.
#include "kernels/simd/numbers.h"
#include "kernels/simd/table.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// Every other one of `2 * kLanes - 1` floats.
KILN_INLINE Vec load_alternate(const float* from) {
  const Vec a = load(from);
  const Vec b = load(from + kLanes - 1);
#if KILN_LANES == 16
  return __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 17, 19, 21, 23, 25, 27, 29, 31);
#elif KILN_LANES == 8
  return __builtin_shufflevector(a, b, 0, 2, 4, 6, 9, 11, 13, 15);
#else
  return __builtin_shufflevector(a, b, 0, 2, 5, 7);
#endif
}

// Works on `kWindows` windows at once, in a vector of that many numbers.
template <PoolOp kOp, class Number, int kWindows>
struct Pooler {
  using V [[gnu::vector_size(kWindows * sizeof(Number))]] = Number;
  using Offset = NumberOf<Mask<Vector<Number>>>;
  using Offsets [[gnu::vector_size(kWindows * sizeof(Number))]] = Offset;
  static constexpr bool kIsGradient = kOp >= PoolOp::MaxGradient;

  const PlanarPoolRow& row;
  const PoolRun& run;

  template <class Visitor>
  KILN_INLINE void each_tap(int64_t first, Visitor visit) const {
    for (int64_t line = 0; line < row.line_count; ++line) {
      for (int64_t i = 0; i < run.span.count; ++i) visit(row.lines[line] + first + i * run.span.step);
    }
  }

  KILN_INLINE static V read(const void* array, int64_t offset, int64_t stride) {
    const Number* from = static_cast<const Number*>(array) + offset;
    V v;
    if (stride == 1 || kWindows == 1) {
      __builtin_memcpy(&v, from, sizeof v);
      return v;
    }
    if constexpr (std::is_same_v<Number, float> && kWindows > 1) {
      if (stride == 2) return load_alternate(from);
    }
    v = V{};
    KILN_UNROLL
    for (int i = 0; i < kWindows; ++i) v[i] = from[i * stride];
    return v;
  }

  KILN_INLINE static void write(void* array, int64_t offset, V v) {
    __builtin_memcpy(static_cast<Number*>(array) + offset, &v, sizeof v);
  }

  // The first window's offset of each winning tap, or -1. As in PyTorch, the first of equals wins, but the last NaN.
  KILN_INLINE Offsets winners(int64_t first, V& best) const {
    best = kLowest<Number> - V{};
    Offsets found =
        static_cast<Offset>(row.line_count > 0 && run.span.count > 0 ? row.lines[0] + first : -1) - Offsets{};
    each_tap(first, [&](int64_t offset) {
      const V value = read(row.x, offset, run.stride);
      const Offsets wins = (value > best) | (value != value);  // NOLINT(misc-redundant-expression)
      found = wins ? static_cast<Offset>(offset) - Offsets{} : found;
      best = wins ? value : best;
    });
    return found;
  }

  // From window `index` of the run, whose result is element `at` of the row.
  KILN_INLINE void pool(int64_t index, int64_t at) const {
    const int64_t first = run.span.first + index * run.stride;
    const auto divisor = static_cast<Number>(row.divisor * run.span.divisor);
    auto* dx = static_cast<Number*>(row.dx);
    if constexpr (kOp == PoolOp::Average) {
      V total{};
      each_tap(first, [&](int64_t offset) { total += read(row.x, offset, run.stride); });
      write(row.y, at, total / divisor);
    } else if constexpr (kOp == PoolOp::AverageGradient) {
      const V share = read(row.y, at, 1) / divisor;
      each_tap(first, [&](int64_t offset) {
        if (run.stride == 1) return write(dx, offset, read(dx, offset, 1) + share);
        for (int i = 0; i < kWindows; ++i) dx[offset + i * run.stride] += share[i];
      });
    } else {
      V best;
      const Offsets found = winners(first, best);
      if constexpr (kOp == PoolOp::Max) return write(row.y, at, best);
      for (int i = 0; i < kWindows; ++i) {
        const int64_t position = found[i] < 0 ? -1 : found[i] + i * run.stride;
        if (kOp == PoolOp::MaxIndex) static_cast<int64_t*>(row.y)[at + i] = position;
        if (kOp == PoolOp::MaxGradient && position >= 0) dx[position] += static_cast<const Number*>(row.y)[at + i];
      }
    }
  }
};

template <PoolOp kOp, class Number>
[[gnu::flatten]] void pool_planar_row(const PlanarPoolRow& request) {
  constexpr int kWidth = kLanesOf<Number>;
  using Several = Pooler<kOp, Number, kWidth>;
  const PlanarPoolRow row = request;
  int64_t at = 0;
  for (int64_t number = 0; number < row.run_count; ++number) {
    const PoolRun run = row.runs[number];
    // A last vector may overlap the one before, unless it adds to its result.
    const int64_t in_vectors =
        Several::kIsGradient || run.windows < kWidth ? run.windows / kWidth * kWidth : run.windows;
    for (int64_t next = 0; next < in_vectors; next += kWidth) {
      const int64_t index = smaller(next, in_vectors - kWidth);
      Several{row, run}.pool(index, at + index);
    }
    for (int64_t index = in_vectors; index < run.windows; ++index)
      Pooler<kOp, Number, 1>{row, run}.pool(index, at + index);
    at += run.windows;
  }
}

template <class Number, int kCount>
void add_poolers(NumberKernels& kernels) {
  kernels.pool_planar_row[kCount - 1] = pool_planar_row<static_cast<PoolOp>(kCount - 1), Number>;
  if constexpr (kCount > 1) add_poolers<Number, kCount - 1>(kernels);
}

}  // namespace

void add_planar_pooling_kernels(Microkernels& table) {
  add_poolers<float, kPoolOpCount>(table.float32);
  add_poolers<double, kPoolOpCount>(table.float64);
  add_poolers<int64_t, 2>(table.int64);
}

}  // namespace kiln::kernels::KILN_ISA
