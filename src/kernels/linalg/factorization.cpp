// Each block of rows or columns first takes one deep product with all that is finished, and is then done row by row.
#include "kernels/linalg/factorization.h"

#include <array>
#include <cmath>

namespace kiln::kernels {
namespace {

constexpr int64_t kBlock = kMaxLanes;
// So that a strip of the right operand stays in L1.
constexpr int64_t kMostDepth = 256;
constexpr int64_t kLeastSharedSize = 128;

template <class Real>
const FactorKernels<Real>& kernels_for(const Microkernels& micro) {
  if constexpr (std::is_same_v<Real, float>) {
    return micro.linalg->floats;
  } else {
    return micro.linalg->doubles;
  }
}

constexpr int kTiny = 4;

// Too small for vectors. The matrix is padded with the identity, so that every loop is unrolled.
template <class Real>
void solve_tiny(const SystemShape& shape, const Real* a, const Real* b, Real* result) {
  const int64_t size = shape.size;
  const int64_t width = shape.columns + 1;
  std::array<std::array<Real, kTiny>, kTiny> lu{{{1}, {0, 1}, {0, 0, 1}, {0, 0, 0, 1}}};
  std::array<int, kTiny> order{0, 1, 2, 3};
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t j = 0; j < size; ++j) lu[i][j] = a[i * *(shape.a_strides.end() - 2) + j * shape.a_strides.back()];
  }
#pragma GCC unroll 4
  for (int k = 0; k < kTiny; ++k) {
    if (k >= size) break;
    int best = k;
    for (int i = k + 1; i < kTiny; ++i) best = std::abs(lu[i][k]) > std::abs(lu[best][k]) ? i : best;
    std::swap(lu[k], lu[best]);
    std::swap(order[k], order[best]);
    result[k * width + shape.columns] = best == k ? lu[k][k] : -lu[k][k];
    if (lu[k][k] == 0) lu[k][k] = static_cast<Real>(shape.least_pivot);
    for (int i = k + 1; i < size; ++i) {
      lu[i][k] /= lu[k][k];
      for (int j = k + 1; j < kTiny; ++j) lu[i][j] -= lu[i][k] * lu[k][j];
    }
  }
  for (int64_t column = 0; column < shape.columns; ++column) {
    std::array<Real, kTiny> x{};
#pragma GCC unroll 4
    for (int i = 0; i < kTiny; ++i) {
      if (i >= size) break;
      x[i] = b[order[i] * *(shape.b_strides.end() - 2) + column * shape.b_strides.back()];
      for (int j = 0; j < i; ++j) x[i] -= lu[i][j] * x[j];
    }
#pragma GCC unroll 4
    for (int i = kTiny - 1; i >= 0; --i) {
      if (i >= size) continue;
      for (int j = i + 1; j < kTiny; ++j) x[i] -= lu[i][j] * x[j];
      result[i * width + column] = x[i] /= lu[i][i];
    }
  }
}

}  // namespace

template <class Real>
class Factorization<Real>::Matrix {
 public:
  Matrix(const Factorization& plan, Real* work)
      : plan_(plan),
        kernels_(kernels_for<Real>(*plan.cpu_.micro)),
        size_(plan.shape_.size),
        stride_(plan.stride_),
        first_(work) {}

  void solve(const Real* a, const Real* b, Real* result) const {
    const SystemShape& shape = plan_.shape_;
    const Range right{plan_.right_, plan_.end_};
    Real* pivots = result + shape.columns;
    load(a, *(shape.a_strides.end() - 2), shape.a_strides.back(), {0, size_}, right.begin);
    load(b, *(shape.b_strides.end() - 2), shape.b_strides.back(), {right.begin, right.begin + shape.columns},
         right.end);
    if (shape.system == System::General) {
      factor(pivots, shape.columns + 1);
    } else {
      for (int64_t i = 0; i < size_; ++i) pivots[i * (shape.columns + 1)] = mend_pivot(i);
    }
    for (int64_t first = 0; right.size() > 0 && first < size_; first += kBlock) {
      const int64_t end = std::min(first + kBlock, size_);
      shape.system == System::Lower ? substitute_down({first, end}, right, true)
                                    : substitute_up({size_ - end, size_ - first}, right);
    }
    for (int64_t i = 0; i < size_; ++i)
      std::copy_n(at(i, right.begin), shape.columns, result + i * (shape.columns + 1));
  }

  // Finds the upper factor, whose rows are contiguous. What lies below the diagonal is never read.
  void cholesky(const Real* a, Real* result) const {
    const Sizes& strides = plan_.shape_.a_strides;
    load(a, strides.back(), *(strides.end() - 2), {0, size_}, plan_.right_);
    for (int64_t first = 0; first < size_; first += kBlock) {
      const Range rows{first, std::min(first + kBlock, size_)};
      const Range columns{first, plan_.right_};
      update(rows, columns, {0, first}, true);
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        update({i, i + 1}, columns, {first, i}, true);
        divide_row(i, columns, *at(i, i) > 0 ? std::sqrt(*at(i, i)) : NAN);
      }
    }
    for (int64_t i = 0; i < size_; ++i) {
      for (int64_t j = 0; j <= i; ++j) result[i * size_ + j] = *at(j, i);
      std::fill(result + i * size_ + i + 1, result + (i + 1) * size_, Real{0});
    }
  }

 private:
  Real* at(int64_t row, int64_t column) const { return first_ + row * stride_ + column; }

  // With zeros after the columns, up to `end`.
  void load(const Real* from, int64_t row_stride, int64_t column_stride, Range columns, int64_t end) const {
    if constexpr (std::is_same_v<Real, float>) {
      plan_.cpu_.micro->copy_block(
          {from, row_stride, column_stride, size_, columns.size(), at(0, columns.begin), stride_, true});
    } else {
      for (int64_t i = 0; i < size_; ++i) {
        for (int64_t j = columns.begin; j < end; ++j)
          *at(i, j) = j < columns.end ? from[i * row_stride + (j - columns.begin) * column_stride] : 0;
      }
    }
  }

  // Takes away the product of [rows, depth], or of the transpose of [depth, rows], with [depth, columns].
  void update(Range rows, Range columns, Range depth, bool is_transposed = false) const {
    const auto part = [&](Range own_rows, Range own_columns) {
      for (int64_t k = depth.begin; k < depth.end; k += kMostDepth) {
        const Pixels<const Real> a = is_transposed ? Pixels<const Real>{at(k, own_rows.begin), 1, stride_}
                                                   : Pixels<const Real>{at(own_rows.begin, k), stride_, 1};
        kernels_.update({a, at(k, own_columns.begin), at(own_rows.begin, own_columns.begin), stride_, own_rows.size(),
                         own_columns.size(), std::min(kMostDepth, depth.end - k)});
      }
    };
    if (!plan_.is_shared_ || depth.size() < kBlock) return part(rows, columns);
    const bool by_rows = rows.size() > columns.size();
    const Range whole = by_rows ? rows : columns;
    const auto cycles =
        static_cast<double>(rows.size() * columns.size() * depth.size()) / static_cast<double>(2 * plan_.lanes_);
    plan_.cpu_.split(divide_up(whole.size(), kBlock), cycles, [&](Range range, int) {
      const Range own{whole.begin + range.begin * kBlock, std::min(whole.begin + range.end * kBlock, whole.end)};
      by_rows ? part(own, columns) : part(rows, own);
    });
  }

  void divide_row(int64_t row, Range columns, Real divisor) const {
    kernels_.divide(at(row, columns.begin), columns.size(), divisor);
  }

  // Returns the pivot as it was.
  Real mend_pivot(int64_t i) const {
    const Real pivot = *at(i, i);
    if (pivot == 0) *at(i, i) = static_cast<Real>(plan_.shape_.least_pivot);
    return pivot;
  }

  void substitute_down(Range rows, Range columns, bool divides) const {
    update(rows, columns, {0, rows.begin});
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      update({i, i + 1}, columns, {rows.begin, i});
      if (divides) divide_row(i, columns, *at(i, i));
    }
  }

  void substitute_up(Range rows, Range columns) const {
    update(rows, columns, {rows.end, size_});
    for (int64_t i = rows.end; i-- > rows.begin;) {
      update({i, i + 1}, columns, {i + 1, rows.end});
      divide_row(i, columns, *at(i, i));
    }
  }

  // Returns the pivot, negated if rows were exchanged.
  Real eliminate(int64_t column, Range panel) const {
    int64_t best = column;
    Real largest = std::abs(*at(column, column));
    for (int64_t i = column + 1; i < size_; ++i) {
      const Real size = std::abs(*at(i, column));
      best = size > largest ? i : best;
      largest = std::max(largest, size);
    }
    if (best != column) std::swap_ranges(at(column, 0), at(column, plan_.end_), at(best, 0));
    const Real pivot = mend_pivot(column);
    kernels_.eliminate({at(column, panel.begin), stride_, size_ - column - 1, panel.size(), column - panel.begin});
    return best == column ? pivot : -pivot;
  }

  // Crout's order. The right-hand side is carried along as more columns.
  void factor(Real* pivots, int64_t pivot_step) const {
    for (int64_t first = 0; first < size_; first += kBlock) {
      const Range rows{first, std::min(first + kBlock, size_)};
      const Range panel{first, std::min(first + kBlock, plan_.right_)};
      update({first, size_}, panel, {0, first});
      for (int64_t i = rows.begin; i < rows.end; ++i) pivots[i * pivot_step] = eliminate(i, panel);
      if (panel.end < plan_.end_) substitute_down(rows, {panel.end, plan_.end_}, false);
    }
  }

  const Factorization& plan_;
  const FactorKernels<Real>& kernels_;
  int64_t size_;
  int64_t stride_;
  Real* first_;
};

template <class Real>
Factorization<Real>::Factorization(SystemShape shape, const CpuContext& cpu)
    : shape_(std::move(shape)),
      cpu_(cpu),
      lanes_(cpu.micro->lanes * kFloatBytes / static_cast<int64_t>(sizeof(Real))),
      right_(round_up(shape_.size, lanes_)),
      end_(right_ + round_up(shape_.columns, lanes_)),
      stride_(end_ % (2 * kBlock) == 0 ? end_ + kBlock : end_),  // so that a column spreads over the cache's sets
      is_shared_(element_count(shape_.batch) < cpu.threads() &&
                 std::max(shape_.size, shape_.columns) >= kLeastSharedSize),
      work_(scratch_.add<Real>(shape_.size * stride_, is_shared_ ? 1 : cpu.threads())) {}

template <class Real>
double Factorization<Real>::flops() const {
  const auto size = static_cast<double>(shape_.size);
  const auto columns = static_cast<double>(shape_.columns);
  const double depth = shape_.system == System::General ? 2 * (size / 3 + columns)
                                                        : (shape_.system == System::Cholesky ? size / 3 : columns);
  return static_cast<double>(element_count(shape_.batch)) * size * size * depth;
}

template <class Real>
void Factorization<Real>::run(const Real* a, const Real* b, Real* result, std::byte* scratch) const {
  const int64_t count = element_count(shape_.batch);
  const auto some = [&](Range range, int thread) {
    const Matrix matrix(*this, work_.in(scratch, thread));
    for (int64_t i = range.begin; i < range.end; ++i) {
      const Real* own = a + offset_at(i, shape_.batch, shape_.a_strides);
      if (shape_.system == System::Cholesky) {
        matrix.cholesky(own, result + i * shape_.size * shape_.size);
        continue;
      }
      const Real* right = b + offset_at(i, shape_.batch, shape_.b_strides);
      Real* solution = result + i * shape_.size * (shape_.columns + 1);
      const bool is_tiny = shape_.system == System::General && shape_.size <= kTiny && shape_.columns <= kTiny;
      is_tiny ? solve_tiny(shape_, own, right, solution) : matrix.solve(own, right, solution);
    }
  };
  if (is_shared_) return some({0, count}, 0);
  cpu_.split(count, flops() / static_cast<double>(lanes_) + 100.0 * static_cast<double>(count * shape_.size), some);
}

template class Factorization<float>;
template class Factorization<double>;

}  // namespace kiln::kernels
