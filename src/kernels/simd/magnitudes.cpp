// Magnitudes are compared as integers, which puts NaN above infinity.
#include "kernels/simd/table.h"
#include "kernels/simd/vector.h"

namespace kiln::kernels::KILN_ISA {
namespace {

KILN_INLINE Ints greater_of(Ints a, Ints b) { return a > b ? a : b; }

// In every lane.
KILN_INLINE Ints largest_magnitude(const float* x, int64_t count) {
  constexpr int64_t kStep = 4 * int64_t{kLanes};
  const auto bits_at = [&](int64_t at) { return bits_of(magnitude(load(x + at))); };
  Ints top{};
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    top = greater_of(top, greater_of(greater_of(bits_at(i), bits_at(i + kLanes)),
                                     greater_of(bits_at(i + kStep / 2), bits_at(i + kStep / 2 + kLanes))));
  }
  for (; i < count; i += kLanes) top = greater_of(top, bits_of(magnitude(Part(count - i).load(x + i))));
  KILN_UNROLL
  for (int turn = kLanes / 2; turn > 0; turn /= 2) top = greater_of(top, bits_of(exchange_lanes(from_bits(top), turn)));
  return top;
}

[[gnu::flatten]] Magnitudes measure_pixels(Pixels<const float> pixels, int64_t rows, int64_t columns,
                                           int64_t channels) {
  Ints least = bits_of(splat(kInfinity));
  Ints greatest{};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const Ints top =
          largest_magnitude(pixels.first + row * pixels.row_stride + column * pixels.column_stride, channels);
      least = top < least ? top : least;
      greatest = greater_of(greatest, top);
    }
  }
  return {from_bits(least)[0], from_bits(greatest)[0]};
}

Range range_above(const float* row, int64_t count, float floor) {
  constexpr int64_t kStep = 4 * int64_t{kLanes};
  const auto is_hidden = [&](int64_t first) {
    Ints hidden = load(row + first) <= floor;
    KILN_UNROLL
    for (int64_t at = kLanes; at < kStep; at += kLanes) hidden &= load(row + first + at) <= floor;
    return sum_of_lanes(__builtin_convertvector(hidden, Vec)) == -kLanes;
  };
  Range range{0, count};
  while (range.end >= kStep && is_hidden(range.end - kStep)) range.end -= kStep;
  while (range.end > 0 && row[range.end - 1] <= floor) --range.end;
  while (range.begin + kStep <= range.end && is_hidden(range.begin)) range.begin += kStep;
  while (range.begin < range.end && row[range.begin] <= floor) ++range.begin;
  return range;
}

}  // namespace

void add_magnitude_kernels(Microkernels& table) {
  table.measure_pixels = measure_pixels;
  table.range_above = range_above;
}

}  // namespace kiln::kernels::KILN_ISA
