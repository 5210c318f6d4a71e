#include "kernels/reduce/search.h"

#include <array>
#include <bit>

namespace kiln::kernels {
namespace {

// Several at once and with no branch on the data, so that their loads overlap. It looks where PyTorch's search does,
// which decides the answer for a row that ends in NaN.
template <bool kRight, int kCount, class T>
void bisect(const T* sorted, int64_t length, const T* values, int64_t* places) {
  std::array<int64_t, kCount> low{};
  std::array<int64_t, kCount> high;
  high.fill(length);
  const auto is_past = [&](int i, int64_t at) { return kRight ? sorted[at] > values[i] : sorted[at] >= values[i]; };
  // These steps leave at most one element, and never start with none.
  for (int64_t left = length; left > 1; left /= 2) {
    for (int i = 0; i < kCount; ++i) {
      const int64_t middle = (low[i] + high[i]) >> 1;
      const int64_t past = -static_cast<int64_t>(is_past(i, middle));
      high[i] += (middle - high[i]) & past;
      low[i] += (middle + 1 - low[i]) & ~past;
    }
  }
  for (int i = 0; i < kCount; ++i)
    places[i] = low[i] + ((high[i] - low[i]) & static_cast<int64_t>(!is_past(i, std::min(low[i], length - 1))));
}

template <bool kRight, class T>
void search_rows(const Lanes& rows, const T* sorted, const T* values, int64_t queries, int64_t* places, Range range) {
  constexpr int kTogether = 4;
  for (int64_t at = range.begin; at < range.end;) {
    const T* row = sorted + at / queries * rows.length;
    const int64_t end = std::min(range.end, (at / queries + 1) * queries);
    for (; at + kTogether <= end; at += kTogether)
      bisect<kRight, kTogether>(row, rows.length, values + at, places + at);
    for (; at < end; ++at) bisect<kRight, 1>(row, rows.length, values + at, places + at);
  }
}

}  // namespace

void search_sorted(const Lanes& rows, const void* sorted, const void* values, int64_t queries, bool right,
                   int64_t* places, const CpuContext& cpu) {
  const int64_t count = rows.outer * queries;
  if (rows.length == 0) return static_cast<void>(std::fill_n(places, count, 0));
  const auto steps = static_cast<double>(std::bit_width(static_cast<uint64_t>(rows.length)));
  cpu.split(count, 4 * steps * static_cast<double>(count), [&](Range range, int) {
    with_wide_type(rows.dtype, [&]<class T>(T) {
      (right ? search_rows<true, T> : search_rows<false, T>)(rows, static_cast<const T*>(sorted),
                                                             static_cast<const T*>(values), queries, places, range);
    });
  });
}

void find_true_positions(const uint8_t* mask, int64_t length, int64_t* positions, int64_t count,
                         const CpuContext& cpu) {
  constexpr int64_t kMaxParts = 64;
  const int64_t parts = cpu.tasks_for(kMaxParts, static_cast<double>(length));
  std::array<int64_t, kMaxParts + 1> starts{};
  cpu.pool.run(parts, [&](int64_t part, int) {
    const Range own = share(length, parts, part);
    starts[part + 1] = own.size() - std::count(mask + own.begin, mask + own.end, 0);
  });
  for (int64_t part = 0; part < parts; ++part) starts[part + 1] = std::min(starts[part] + starts[part + 1], count);
  cpu.pool.run(parts, [&](int64_t part, int) {
    // Every position is written, and stays only if it is true.
    const Range own = share(length, parts, part);
    for (int64_t at = own.begin, to = starts[part], end = starts[part + 1]; to < end && at < own.end; ++at) {
      positions[to] = at;
      to += mask[at] != 0 ? 1 : 0;
    }
  });
  std::fill(positions + starts[parts], positions + count, 0);
}

}  // namespace kiln::kernels
