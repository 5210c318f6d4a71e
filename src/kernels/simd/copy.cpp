// Copies and transposes.
#include "kernels/simd/table.h"
#include "kernels/simd/transpose.h"

namespace kiln::kernels::KILN_ISA {
namespace {

KILN_INLINE void transpose_square(const BlockCopy& copy, int64_t row, int64_t column, int64_t rows, int64_t columns) {
  const float* from = copy.from + row + column * copy.column_stride;
  float* to = copy.to + row * copy.to_stride + column;
  Vec square[kLanes];
  KILN_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = i < columns ? Part(rows).load(from + i * copy.column_stride) : Vec{};
  transpose(square);
  // Narrow dense rows are stored whole, each over the start of the next, until that would pass the block's end.
  const bool overlaps = copy.to_stride == copy.columns && copy.columns < kLanes && rows >= 2 * int64_t{kLanes};
  const Part stored(copy.pad || overlaps ? kLanes : columns);
  KILN_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < rows) stored.store(to + i * copy.to_stride, square[i]);
  }
}

void copy_transposed(const BlockCopy copy) {
  // Short strips keep the lines being written in L1 while the reads run along their own rows.
  constexpr int64_t kStripRows = 128;
  for (int64_t strip = 0; strip < copy.rows; strip += kStripRows) {
    for (int64_t column = 0; column < copy.columns; column += kLanes) {
      for (int64_t row = strip; row < smaller(strip + kStripRows, copy.rows); row += kLanes) {
        if (row + kLanes <= copy.rows && column + kLanes <= copy.columns) {
          const float* from = copy.from + row + column * copy.column_stride;
          for (int i = 0; row % kMaxLanes == 0 && column + 2 * kLanes < copy.columns && i < kLanes; ++i) {
            __builtin_prefetch(from + (2 * kLanes + i) * copy.column_stride);
          }
          transpose_whole_square(from, copy.column_stride, copy.to + row * copy.to_stride + column, copy.to_stride);
        } else {
          transpose_square(copy, row, column, copy.rows - row, copy.columns - column);
        }
      }
    }
  }
}

// A panel's rows are short and far apart, so many must be on their way at once.
template <int kVectors>
void copy_panel(const BlockCopy copy) {
  for (int64_t row = 0; row < copy.rows; ++row) {
    KILN_UNROLL
    for (int64_t at = 0; at < int64_t{kVectors} * kLanes; at += kLanes) {
      store(copy.to + row * copy.to_stride + at, load(copy.from + row * copy.row_stride + at));
    }
  }
}

// Two runs shuffled together, as a channel shuffle does.
void copy_pairs(const BlockCopy copy) {
  for_each_vector(copy.rows, [&](int64_t row, Part part) {
    const Vec a = part.load(copy.from + row);
    const Vec b = part.load(copy.from + copy.column_stride + row);
    const int64_t left = 2 * (copy.rows - row);
    Part(left).store(copy.to + 2 * row, zip_low(a, b));
    if (left > kLanes) Part(left - kLanes).store(copy.to + 2 * row + kLanes, zip_high(a, b));
  });
}

// Each vector reads its second half a place early, so as to stay within the run. The last overlaps the one before it.
void copy_every_other(const float* from, int64_t count, float* to) {
  const Ints picks = lane_numbers() * 2 + (lane_numbers() >= kLanes / 2 ? 1 - kLanes : 0);
  const auto copy_vector = [&](int64_t i) {
    const Vec low = pick_lanes(load(from + 2 * i), picks);
    store(to + i, lane_numbers() < kLanes / 2 ? low : pick_lanes(load(from + 2 * i + kLanes - 1), picks));
  };
  for (int64_t i = 0; i + kLanes < count; i += kLanes) copy_vector(i);
  copy_vector(count - kLanes);
}

// Each element a few times over. A whole vector is stored for each, and the next overwrites what was too much.
void copy_repeated(const BlockCopy copy) {
  const int64_t total = copy.rows * copy.columns;
  for (int64_t row = 0, at = 0; row < copy.rows; ++row, at += copy.columns)
    Part(total - at).store(copy.to + at, splat(copy.from[row * copy.row_stride]));
}

void copy_block(const BlockCopy& request) {
  const BlockCopy copy = request;
  if (copy.row_stride == 1 && copy.columns == 2 && copy.to_stride == 2 && !copy.pad) return copy_pairs(copy);
  if (copy.column_stride == 0 && copy.columns < kLanes && copy.to_stride == copy.columns && !copy.pad)
    return copy_repeated(copy);
  if (copy.row_stride == 1 && copy.column_stride > 1 && copy.rows > 2) return copy_transposed(copy);
  if (copy.column_stride == 1 && copy.columns == 2 * kLanes) return copy_panel<2>(copy);
  if (copy.column_stride == 1 && copy.columns == 4 * kLanes) return copy_panel<4>(copy);
  for (int64_t row = 0; row < copy.rows; ++row) {
    const float* from = copy.from + row * copy.row_stride;
    float* to = copy.to + row * copy.to_stride;
    const auto put = [&](int64_t i, Part part, Vec v) { copy.pad ? store(to + i, v) : part.store(to + i, v); };
    if (copy.column_stride == 1) {
      for_each_vector(copy.columns, [&](int64_t i, Part part) { put(i, part, part.load(from + i)); });
    } else if (copy.column_stride == -1) {
      const Ints backwards = kLanes - 1 - lane_numbers();
      int64_t i = 0;
      for (; i + kLanes <= copy.columns; i += kLanes)
        store(to + i, pick_lanes(load(from - i - (kLanes - 1)), backwards));
      for (; i < copy.columns; ++i) to[i] = from[-i];
      for (; copy.pad && i % kLanes != 0; ++i) to[i] = 0;
    } else if (copy.column_stride == 0) {
      for_each_vector(copy.columns, [&](int64_t i, Part part) { put(i, part, part.keep(splat(*from), 0)); });
    } else {
      if (copy.column_stride == 2 && copy.columns >= kLanes) {
        copy_every_other(from, copy.columns, to);
      } else {
        for (int64_t i = 0; i < copy.columns; ++i) to[i] = from[i * copy.column_stride];
      }
      for (int64_t i = copy.columns; copy.pad && i % kLanes != 0; ++i) to[i] = 0;
    }
  }
}

}  // namespace

void add_copy_kernels(Microkernels& table) { table.copy_block = copy_block; }

}  // namespace kiln::kernels::KILN_ISA
