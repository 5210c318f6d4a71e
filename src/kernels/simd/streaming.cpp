// Kernels bound by memory rather than arithmetic: copies, and products with a single row.
#include "kernels/simd/functions.h"

namespace kiln::kernels::KILN_ISA {
namespace {

KILN_INLINE void transpose(Vec (&rows)[kLanes]) {
  KILN_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    KILN_UNROLL
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip_low(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip_high(rows[i], rows[i + kLanes / 2]);
    }
    KILN_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// On AVX2, loads can swap the halves of vectors, which its shuffles are slow to do.
KILN_INLINE void transpose_whole_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
#if defined(KILN_AVX2)
  KILN_UNROLL
  for (int64_t half = 0; half < kLanes; half += 4) {
    Vec rows[4];
    KILN_UNROLL
    for (int i = 0; i < 4; ++i)
      rows[i] = _mm256_loadu2_m128(from + (i + 4) * from_stride + half, from + i * from_stride + half);
    const Vec pairs[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3]),
                         _mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    KILN_UNROLL
    for (int i = 0; i < 4; i += 2) {
      store(to + (half + i) * to_stride, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0x44));
      store(to + (half + i + 1) * to_stride, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0xee));
    }
  }
#else
  Vec square[kLanes];
  KILN_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * from_stride);
  transpose(square);
  KILN_UNROLL
  for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, square[i]);
#endif
}

KILN_INLINE void transpose_square(const BlockCopy& copy, int64_t row, int64_t column, int64_t rows, int64_t columns) {
  const float* from = copy.from + row + column * copy.column_stride;
  float* to = copy.to + row * copy.to_stride + column;
  Vec square[kLanes];
  KILN_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = i < columns ? Part(rows).load(from + i * copy.column_stride) : Vec{};
  transpose(square);
  const Part stored(copy.pad ? kLanes : columns);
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

void copy_block(const BlockCopy& request) {
  const BlockCopy copy = request;
  if (copy.row_stride == 1 && copy.columns == 2 && copy.to_stride == 2 && !copy.pad) return copy_pairs(copy);
  if (copy.row_stride == 1 && copy.column_stride > 1 && copy.rows > 2) return copy_transposed(copy);
  if (copy.column_stride == 1 && copy.columns == 2 * kLanes) return copy_panel<2>(copy);
  if (copy.column_stride == 1 && copy.columns == 4 * kLanes) return copy_panel<4>(copy);
  for (int64_t row = 0; row < copy.rows; ++row) {
    const float* from = copy.from + row * copy.row_stride;
    float* to = copy.to + row * copy.to_stride;
    const auto put = [&](int64_t i, Part part, Vec v) { copy.pad ? store(to + i, v) : part.store(to + i, v); };
    if (copy.column_stride == 1) {
      for_each_vector(copy.columns, [&](int64_t i, Part part) { put(i, part, part.load(from + i)); });
    } else if (copy.column_stride == 0) {
      for_each_vector(copy.columns, [&](int64_t i, Part part) { put(i, part, part.keep(splat(*from), 0)); });
    } else {
      for (int64_t i = 0; i < copy.columns; ++i) to[i] = from[i * copy.column_stride];
      for (int64_t i = copy.columns; copy.pad && i % kLanes != 0; ++i) to[i] = 0;
    }
  }
}

// Several rows at once keep several streams from memory in flight.
constexpr int kStreams = 4;

template <Element kElement>
KILN_INLINE int64_t words_of(const RowCombination& sum) {
  constexpr int64_t kColumns = int64_t{per_word(kElement)} * kLanes;
  return kElement == Element::Float32 ? sum.columns : (sum.columns + kColumns - 1) / kColumns * kLanes;
}

template <Element kElement, int kRows>
KILN_INLINE void add_rows(const RowCombination& sum, int64_t first) {
  const float* rows[kRows];
  const float* following[kRows];
  Vec factors[kRows];
  KILN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = row_at(sum.matrix, sum.indices[first + r]);
    following[r] = row_at(sum.matrix, sum.indices[smaller(first + kRows + r, sum.count - 1)]);
    factors[r] = splat(sum.factors[first + r]);
  }
  constexpr int kCount = per_word(kElement);
  float* const y = sum.y;
  for_each_vector(words_of<kElement>(sum), [&](int64_t i, Part part) {
    Vec words[kRows];
    KILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      __builtin_prefetch(following[r] + i, 0, 2);  // the hardware cannot guess which rows are skipped
      words[r] = part.load(rows[r] + i);
    }
    KILN_UNROLL
    for (int index = 0; index < kCount; ++index) {
      float* place = y + i * kCount + int64_t{index} * kLanes;
      Vec total = part.load(place);
      KILN_UNROLL
      for (int r = 0; r < kRows; ++r) total += factors[r] * element_of<kElement>(words[r], index);
      part.store(place, total);
    }
  });
}

template <Element kElement>
void combine_block(const RowCombination& sum, int64_t row, int64_t end) {
  for_each_vector(words_of<kElement>(sum) * per_word(kElement),
                  [&](int64_t i, Part part) { part.store(sum.y + i, Vec{}); });
  for (; row + kStreams <= end; row += kStreams) add_rows<kElement, kStreams>(sum, row);
  for (; row < end; ++row) add_rows<kElement, 1>(sum, row);
}

// Many rows go in blocks, whose sums carry into float64.
template <Element kElement>
void combine_rows_of(const RowCombination& sum) {
  constexpr int64_t kStripColumns = 4096;
  if (sum.count <= kMaxFloatTerms) return combine_block<kElement>(sum, 0, sum.count);
  double totals[kStripColumns];
  for (int64_t first = 0; first < sum.columns; first += kStripColumns) {
    RowCombination strip = sum;
    strip.matrix.first += first / per_word(kElement);
    strip.y += first;
    strip.columns = smaller(kStripColumns, sum.columns - first);
    for (int64_t i = 0; i < strip.columns; ++i) totals[i] = 0;
    for (int64_t row = 0; row < sum.count; row += kMaxFloatTerms) {
      combine_block<kElement>(strip, row, smaller(row + kMaxFloatTerms, sum.count));
      for (int64_t i = 0; i < strip.columns; ++i) totals[i] += strip.y[i];
    }
    for (int64_t i = 0; i < strip.columns; ++i) strip.y[i] = static_cast<float>(totals[i]);
  }
}

void combine_rows(const RowCombination& sum) {
  if (sum.element == Element::BFloat16) return combine_rows_of<Element::BFloat16>(sum);
  if (sum.element == Element::Int8) return combine_rows_of<Element::Int8>(sum);
  combine_rows_of<Element::Float32>(sum);
}

template <int kRows>
KILN_INLINE void dot_some(Rows<const float> matrix, int64_t first, const float* x, int64_t depth, float* y) {
  float totals[kRows];
  sum_along(depth, totals, [&](int64_t i, Part part, Vec* sums) {
    const Vec factor = part.load(x + i);
    KILN_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r] += factor * part.load(matrix.first + (first + r) * matrix.stride + i);
  });
  KILN_UNROLL
  for (int r = 0; r < kRows; ++r) y[first + r] = totals[r];
}

void dot_rows(Rows<const float> matrix, int64_t rows, const float* x, int64_t depth, float* y) {
  int64_t row = 0;
  for (; row + kStreams <= rows; row += kStreams) dot_some<kStreams>(matrix, row, x, depth, y);
  for (; row < rows; ++row) dot_some<1>(matrix, row, x, depth, y);
}

void finish_scaled_row(const float* x, float factor, float* y, int64_t columns, const Epilogue& request) {
  const Epilogue epilogue = request;
  for_each_vector(columns, [&](int64_t i, Part part) {
    Vec sum[] = {part.load(x + i) * factor};
    Finish(epilogue, i, part).store(sum, 1, y, i, 0);
  });
  if (runs_after_store(epilogue.activation)) activate(epilogue.activation, {y, columns}, 1, columns);
}

void finish_row(float* y, int64_t columns, const Epilogue& epilogue) { finish_scaled_row(y, 1, y, columns, epilogue); }

void scale_rows(Rows<float> block, int64_t rows, int64_t columns, const float* factors) {
  for (int64_t row = 0; row < rows; ++row) {
    float* values = row_at(block, row);
    const float factor = factors[row];
    for_each_vector(columns, [&](int64_t i, Part part) { part.store(values + i, part.load(values + i) * factor); });
  }
}

}  // namespace

void add_streaming_kernels(Microkernels& table) {
  table.copy_block = copy_block;
  table.combine_rows = combine_rows;
  table.dot_rows = dot_rows;
  table.finish_row = finish_row;
  table.scale_rows = scale_rows;
  table.finish_scaled_row = finish_scaled_row;
}

}  // namespace kiln::kernels::KILN_ISA
