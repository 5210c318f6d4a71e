// Products with a single row, which memory bounds and not arithmetic.
#include "kernels/simd/formats.h"
#include "kernels/simd/table.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// Several rows at once keep several streams from memory in flight.
constexpr int kStreams = 4;

template <Format kFormat, int kRows>
KILN_INLINE void add_rows(const RowCombination& sum, int64_t first) {
  constexpr int64_t kBytes = info(kFormat).bits / 8;
  const auto row = [&](int64_t i) {
    return static_cast<const char*>(sum.matrix.first) + sum.indices[i] * sum.matrix.stride * kBytes;
  };
  const char* rows[kRows];
  const char* following[kRows];
  Vec factors[kRows];
  KILN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = row(first + r);
    following[r] = row(smaller(first + kRows + r, sum.count - 1));
    factors[r] = splat(sum.factors[first + r]);
  }
  float* const y = sum.y;
  for_each_vector(sum.columns, [&](int64_t i, Part part) {
    Vec total = part.load(y + i);
    KILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      __builtin_prefetch(following[r] + i * kBytes, 0, 2);  // the hardware cannot guess which rows are skipped
      total += factors[r] * load_numbers<kFormat>(rows[r], i, part);
    }
    part.store(y + i, total);
  });
}

template <Format kFormat>
void combine_block(const RowCombination& sum, int64_t row, int64_t end) {
  for_each_vector(sum.columns, [&](int64_t i, Part part) { part.store(sum.y + i, Vec{}); });
  for (; row + kStreams <= end; row += kStreams) add_rows<kFormat, kStreams>(sum, row);
  for (; row < end; ++row) add_rows<kFormat, 1>(sum, row);
}

// Many rows go in blocks, whose sums carry into float64.
template <Format kFormat>
void combine_rows_of(const RowCombination& sum) {
  constexpr int64_t kStripColumns = 4096;
  constexpr int64_t kBytes = info(kFormat).bits / 8;
  if (sum.count <= kMaxFloatTerms) return combine_block<kFormat>(sum, 0, sum.count);
  double totals[kStripColumns];
  for (int64_t first = 0; first < sum.columns; first += kStripColumns) {
    RowCombination strip = sum;
    strip.matrix.first = static_cast<const char*>(sum.matrix.first) + first * kBytes;
    strip.y += first;
    strip.columns = smaller(kStripColumns, sum.columns - first);
    for (int64_t i = 0; i < strip.columns; ++i) totals[i] = 0;
    for (int64_t row = 0; row < sum.count; row += kMaxFloatTerms) {
      combine_block<kFormat>(strip, row, smaller(row + kMaxFloatTerms, sum.count));
      for (int64_t i = 0; i < strip.columns; ++i) totals[i] += strip.y[i];
    }
    for (int64_t i = 0; i < strip.columns; ++i) strip.y[i] = static_cast<float>(totals[i]);
  }
}

void combine_rows(const RowCombination& sum) {
  with_weight_format(sum.format, [&]<Format kFormat> {
    if constexpr (info(kFormat).bits >= 8) combine_rows_of<kFormat>(sum);
  });
}

template <Format kFormat, int kRows>
KILN_INLINE void dot_some(Rows<const void> matrix, int64_t first, const float* x, int64_t depth, float* y) {
  float totals[kRows];
  sum_along(depth, totals, [&](int64_t i, Part part, Vec* sums) {
    const Vec factor = part.load(x + i);
    KILN_UNROLL
    for (int r = 0; r < kRows; ++r)
      sums[r] += factor * load_numbers<kFormat>(matrix.first, (first + r) * matrix.stride + i, part);
  });
  KILN_UNROLL
  for (int r = 0; r < kRows; ++r) y[first + r] = totals[r];
}

[[gnu::flatten]] void dot_rows(Format format, Rows<const void> matrix, int64_t rows, const float* x, int64_t depth,
                               float* y) {
  with_weight_format(format, [&]<Format kFormat> {
    if constexpr (!info(kFormat).is_integer()) {
      int64_t row = 0;
      for (; row + kStreams <= rows; row += kStreams) dot_some<kFormat, kStreams>(matrix, row, x, depth, y);
      for (; row < rows; ++row) dot_some<kFormat, 1>(matrix, row, x, depth, y);
    }
  });
}

// Sums have to be independent to keep the FMA pipes full, so each number of a word has its own where they fit.
template <Format kFormat, int kVectors>
void multiply_row_of(const PanelGemv request) {
  constexpr int kCount = info(kFormat).per_word();
  constexpr int kChains = kCount * kVectors <= kRegisters / 2 ? kCount : kRegisters / 2 / 4;
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  constexpr int64_t kAhead = 512;
  const PackedPanel& panel = request.panel;
  const int64_t span = panel.group_size > 0 ? panel.group_size : kMaxFloatTerms;
  const auto* words = static_cast<const float*>(panel.words);
  Vec totals[kVectors] = {};
  Vec lost[kVectors] = {};
  for (int64_t first = 0, group = 0; first < request.depth; first += span, ++group) {
    const int64_t end = smaller(first + span, request.depth);
    Vec sums[kChains][kVectors] = {};
    for (int64_t k = first; k < end; k += kCount, words += kWidth) {
      Vec row[kVectors];
      KILN_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        if (kCount > 1 && v * kLanes % kMaxLanes == 0) __builtin_prefetch(words + kAhead + v * kLanes);
        row[v] = in_register(load(words + v * kLanes));
      }
      KILN_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const Vec x = splat(request.x[k + i]);
        KILN_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[i % kChains][v] += x * number_of<kFormat>(row[v], i);
      }
    }
    float inputs = 0;
    for (int64_t k = first; panel.zero_points != nullptr && k < end; ++k) inputs += request.x[k];
    KILN_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      Vec sum = sums[0][v];
      KILN_UNROLL
      for (int i = 1; i < kChains; ++i) sum += sums[i][v];
      if (panel.zero_points != nullptr) sum -= inputs * load_parameters(panel, panel.zero_points, group, v * kLanes);
      if (panel.group_size > 0) {
        totals[v] += sum * load_parameters(panel, panel.scales, group, v * kLanes);
        continue;
      }
      // What each addition loses is kept apart, so that the rounding does not grow with the depth.
      const Vec total = totals[v] + sum;
      lost[v] += magnitude(total) < kInfinity ? (totals[v] - total) + sum : Vec{};
      totals[v] = total;
    }
  }
  KILN_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) store(request.y + v * kLanes, totals[v] + lost[v]);
}

template <int kVectors = kRegisters / 8>
void multiply_row(const PanelGemv& request) {
  if constexpr (kVectors > 1) {
    if (request.panel.width < int64_t{kVectors} * kLanes) return multiply_row<kVectors - 1>(request);
  }
  with_weight_format(request.panel.format, [&]<Format kFormat> { multiply_row_of<kFormat, kVectors>(request); });
}

}  // namespace

void add_gemv_kernels(Microkernels& table) {
  table.combine_rows = combine_rows;
  table.dot_rows = dot_rows;
  table.multiply_row = multiply_row<>;
}

}  // namespace kiln::kernels::KILN_ISA
