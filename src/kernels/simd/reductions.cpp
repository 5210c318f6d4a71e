// Sums, products, extremes and their positions, along the rows or the columns of a tile.
#include "kernels/simd/numbers.h"
#include "kernels/simd/table.h"

namespace kiln::kernels::KILN_ISA {
namespace {

template <ReductionOp kOp, class Number>
struct Reducer {
  using V = Vector<Number>;
  using Position = NumberOf<Mask<V>>;
  static constexpr int64_t kWidth = kLanesOf<Number>;
  static constexpr bool kIsLargest = kOp == ReductionOp::Max || kOp == ReductionOp::ArgMax;
  static constexpr bool kFindsPosition = kOp >= ReductionOp::ArgMax;

  KILN_INLINE static V identity() {
    if (kOp <= ReductionOp::Prod) return filled<V>(kOp == ReductionOp::Sum ? 0 : 1);
    return filled<V>(kIsLargest ? kLowest<Number> : kHighest<Number>);
  }

  KILN_INLINE static V combine(V a, V b) {
    using Wrapping = std::conditional_t<std::is_integral_v<Number>, Bits<V>, V>;
    if (kOp == ReductionOp::Sum) return bit_cast<V>(bit_cast<Wrapping>(a) + bit_cast<Wrapping>(b));
    if (kOp == ReductionOp::Prod) return bit_cast<V>(bit_cast<Wrapping>(a) * bit_cast<Wrapping>(b));
    return kIsLargest ? maximum(a, b) : minimum(a, b);
  }

  template <class T>
  KILN_INLINE static auto beats(T candidate, T best) {
    return (best == best) & ((kIsLargest ? candidate <= best : candidate >= best) == 0);  // NOLINT: a test for NaN
  }

  KILN_INLINE static V total_of(const Number* x, int64_t count) {
    constexpr int64_t kChains = 4;
    V total = identity();
    int64_t i = 0;
    if (count >= kChains * kWidth) {
      V totals[kChains] = {total, total, total, total};
      for (; i + kChains * kWidth <= count; i += kChains * kWidth) {
        KILN_UNROLL
        for (int chain = 0; chain < kChains; ++chain)
          totals[chain] = combine(totals[chain], load_numbers(x + i + chain * kWidth));
      }
      total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
    }
    for (; i + kWidth <= count; i += kWidth) total = combine(total, load_numbers(x + i));
    if (i < count) {
      const Ints is_inside = lane_numbers() < static_cast<int>((count - i) * kLanes / kWidth);
      total = combine(
          total, bit_cast<V>(is_inside ? bit_cast<Vec>(load_numbers(x + i, count - i)) : bit_cast<Vec>(identity())));
    }
    KILN_UNROLL
    for (int turn = kLanes / 2; turn >= kLanes / kWidth; turn /= 2)
      total = combine(total, bit_cast<V>(exchange_lanes(bit_cast<Vec>(total), turn)));
    return total;
  }

  // The row's extreme is there, and is any NaN that the row has.
  KILN_INLINE static int64_t position_of(Number extreme, const Number* x, int64_t count) {
    const auto is_short = [](auto value, Number bound) { return kIsLargest ? value < bound : value > bound; };
    int64_t i = 0;
    if (extreme != extreme) {    // NOLINT(misc-redundant-expression)
      while (x[i] == x[i]) ++i;  // NOLINT(misc-redundant-expression)
      return i;
    }
    while (i + kWidth < count && !any(~is_short(load_numbers(x + i), extreme))) i += kWidth;
    // No branch on the data, which would be mispredicted in every row.
    int64_t found = i;
    for (int64_t k = smaller(i + kWidth, count); k-- > i;) found += (k - found) & -int64_t{!is_short(x[k], extreme)};
    return found;
  }

  [[gnu::flatten]] static void rows(const ReductionTile& request) {
    const ReductionTile tile = request;
    auto* totals = static_cast<Number*>(tile.totals);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const Number* x = static_cast<const Number*>(tile.x) + row * tile.stride;
      const V total = total_of(x, tile.columns);
      if constexpr (!kFindsPosition) {
        totals[row] = combine(filled<V>(totals[row]), total)[0];
      } else if (beats(total[0], totals[row])) {
        totals[row] = total[0];
        static_cast<Position*>(tile.positions)[row] = tile.first_position + position_of(total[0], x, tile.columns);
      }
    }
  }

  [[gnu::flatten]] static void columns(const ReductionTile& request) {
    const ReductionTile tile = request;
    const auto reduce = [&](int64_t column, int64_t count) {
      const Number* x = static_cast<const Number*>(tile.x) + column;
      Number* totals = static_cast<Number*>(tile.totals) + column;
      V total = load_numbers(totals, count);
      if constexpr (kFindsPosition) {
        Position* positions = static_cast<Position*>(tile.positions) + column;
        Mask<V> best = load_numbers(positions, count);
        Mask<V> position = filled<Mask<V>>(static_cast<Position>(tile.first_position));
        for (int64_t row = 0; row < tile.rows; ++row, position += 1) {
          const V value = load_numbers(x + row * tile.stride, count);
          best = beats(value, total) ? position : best;
          total = combine(total, value);
        }
        store_numbers(positions, best, count);
      } else {
        for (int64_t row = 0; row < tile.rows; ++row)
          total = combine(total, load_numbers(x + row * tile.stride, count));
      }
      store_numbers(totals, total, count);
    };
    int64_t column = 0;
    for (; column + kWidth <= tile.columns; column += kWidth) reduce(column, kWidth);
    if (column < tile.columns) reduce(column, tile.columns - column);
  }
};

template <class Number, int kNumber = 0>
void add_reducers(NumberKernels& kernels) {
  using Kernels = Reducer<static_cast<ReductionOp>(kNumber), Number>;
  kernels.reduce_rows[kNumber] = Kernels::rows;
  kernels.reduce_columns[kNumber] = Kernels::columns;
  if constexpr (kNumber + 1 < kReductionOpCount) add_reducers<Number, kNumber + 1>(kernels);
}

}  // namespace

void add_reduction_kernels(Microkernels& table) {
  add_reducers<float, static_cast<int>(ReductionOp::Max)>(table.float32);
  add_reducers<double>(table.float64);
  add_reducers<int64_t>(table.int64);
}

}  // namespace kiln::kernels::KILN_ISA
