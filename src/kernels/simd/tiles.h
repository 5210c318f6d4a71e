#pragma once

#include "kernels/simd/functions.h"

// The register tile of a matrix product. Its `Terms` say how one word of A and a vector of B's add to a vector of sums:
// `Sums`, `start(product, column)`, `repeat(word)`, `add(sums, a, b)` and `to_floats(sums)`.
namespace kiln::kernels::KILN_ISA {

// The sums, one row of the panel and one element of A must fit in the registers.
constexpr int kPanelVectors = kRegisters / 8;
// Eight sums hide the latency of two FMA pipes, and more row pointers would not stay in registers.
constexpr int kMaxTileRows = 8;
constexpr int tile_rows(int vectors) { return vectors == kPanelVectors ? 6 : kMaxTileRows; }

constexpr int64_t kLineBytes = 64;

// Steps of the depth between two requests for memory.
constexpr int64_t kChunk = 16;

// Asks for the next call's memory a few lines at a time, so that its traffic is spread under this call's arithmetic.
class Cursor {
 public:
  Cursor(const Prefetch& first, const Prefetch& second, int64_t chunks) : second_(second) {
    const int64_t lines = lines_of(first) + lines_of(second);
    rate_ = lines <= chunks ? 1 : (lines - 1) / (chunks + (chunks == 0 ? 1 : 0)) + 1;
    start(first);
    if (left_ == 0) start_second();
  }

  KILN_INLINE void advance() {
    if (left_ <= 0) return;
    for (int64_t lines = smaller(rate_, left_); lines > 0; --lines) {
      __builtin_prefetch(piece_ + within_, 0, 2);
      within_ += kLineBytes;
      const bool ends = within_ >= piece_bytes_;
      piece_ += ends ? stride_ : 0;
      within_ = ends ? 0 : within_;
    }
    left_ -= rate_;
    if (left_ <= 0) start_second();
  }

 private:
  KILN_INLINE static int64_t bytes_of(const Prefetch& ahead) {
    return ahead.bytes + (ahead.bytes > 0 ? reinterpret_cast<intptr_t>(ahead.first) & (kLineBytes - 1) : 0);
  }
  KILN_INLINE static int64_t lines_of(const Prefetch& ahead) {
    return (bytes_of(ahead) + kLineBytes - 1) / kLineBytes * ahead.count;
  }

  KILN_INLINE void start(const Prefetch& ahead) {
    piece_ = static_cast<const char*>(ahead.first);
    stride_ = ahead.stride;
    piece_bytes_ = bytes_of(ahead);
    left_ = lines_of(ahead);
    within_ = 0;
  }

  KILN_INLINE void start_second() {
    start(second_);
    second_.count = 0;
  }

  Prefetch second_;
  const char* piece_;
  int64_t stride_;
  int64_t piece_bytes_;
  int64_t left_;
  int64_t rate_;
  int64_t within_;
};

template <class Sums, int kRows, int kVectors, class Body>
KILN_INLINE void each_sum(Sums (&sums)[kRows][kVectors], Part last, Body body) {
  KILN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    KILN_UNROLL
    for (int v = 0; v < kVectors; ++v) body(sums[row][v], row, v * kLanes, v == kVectors - 1 ? last : Part(kLanes));
  }
}

template <int kRows, int kVectors>
KILN_INLINE void store_tile(const PanelProduct& product, const int64_t (&offsets)[kRows], Part last,
                            Vec (&sums)[kRows][kVectors]) {
  const Epilogue& epilogue = product.epilogue;
  const auto each = [&](auto body) __attribute__((always_inline)) { each_sum(sums, last, body); };
  float* const c = product.c.first;
  if (epilogue.scale != 1) each([&](Vec& sum, int, int, Part) { sum *= epilogue.scale; });
  if (epilogue.scales != nullptr)
    each([&](Vec& sum, int, int column, Part part) { sum *= part.load(epilogue.scales + column); });
  if (product.accumulate)
    each([&](Vec& sum, int row, int column, Part part) { sum += part.load(c + offsets[row] + column); });
  if (epilogue.bias != nullptr)
    each([&](Vec& sum, int, int column, Part part) { sum += part.load(epilogue.bias + column); });
  if (epilogue.addend != nullptr) {
    each([&](Vec& sum, int row, int column, Part part) { sum += part.load(epilogue.addend + offsets[row] + column); });
  }
  if (epilogue.activation == Activation::Clamp)
    each([&](Vec& sum, int, int, Part) { sum = clamp(sum, splat(epilogue.min), splat(epilogue.max)); });
  each([&](Vec& sum, int row, int column, Part part) { part.store(c + offsets[row] + column, sum); });
}

KILN_INLINE Vec repeat_word(const float* word) {
  int32_t bits = 0;
  __builtin_memcpy(&bits, word, sizeof bits);
  return from_bits(Ints{} + bits);
}

template <class Terms, int kRows, int kVectors>
KILN_INLINE void sum_tile(const PanelProduct& product, int64_t first_row, Cursor& cursor,
                          Vec (&results)[kRows][kVectors]) {
  typename Terms::Sums sums[kRows][kVectors];
  each_sum(sums, Part(kLanes), [&](auto& sum, int, int column, Part) { sum = Terms::start(product, column); });
  const float* a[kRows];
  KILN_UNROLL
  for (int row = 0; row < kRows; ++row) a[row] = row_at(product.a, first_row + row);
  const float* b = product.b;
  const int64_t a_step = product.a_step;
  const int64_t b_stride = product.b_stride;
  int64_t at = 0;
  const auto step = [&]() __attribute__((always_inline)) {
    asm("" : "+r"(at));  // one index for all the rows, where the compiler would move a pointer for each
    Vec weights[kVectors];
    KILN_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) weights[v] = load(b + v * kLanes);
    KILN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec x = Terms::repeat(a[row] + at);
      KILN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = Terms::add(sums[row][v], x, weights[v]);
    }
    at += a_step;
    b += b_stride;
  };
  if (product.depth == 1) {
    for (int64_t segment = 0; segment < product.segment_count;) {
      cursor.advance();
      const int64_t end = smaller(segment + kChunk, product.segment_count);
      _Pragma("GCC unroll 1") for (; segment < end; ++segment) {
        at = product.segments[segment];
        step();
      }
    }
  } else {
    for (int64_t segment = 0; segment < product.segment_count; ++segment) {
      at = product.segments[segment];
      for (int64_t left = product.depth; left > 0; left -= kChunk) {
        cursor.advance();
        _Pragma("GCC unroll 1") for (int64_t steps = smaller(left, kChunk); steps > 0; --steps) step();
      }
    }
  }
  each_sum(sums, Part(kLanes),
           [&](auto& sum, int row, int column, Part) { results[row][column / kLanes] = Terms::to_floats(sum); });
}

template <class Terms, int kRows, int kVectors>
[[gnu::flatten]] void multiply_tiles(const PanelProduct& product, int64_t first_row, int64_t count, Cursor& cursor) {
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  const float* const far = product.epilogue.addend != nullptr ? product.epilogue.addend : product.c.first;
  for (; count > 0; --count, first_row += kRows) {
    int64_t offsets[kRows];
    KILN_UNROLL
    for (int row = 0; row < kRows; ++row) offsets[row] = row_at(product.c, first_row + row) - product.c.first;
    // What lies beside this tile is the next panel's, which has longer to arrive.
    for (int row = 0; row < kRows && !product.c_is_near; ++row) {
      KILN_UNROLL
      for (int64_t at = 0; at < 2 * kWidth; at += kLineBytes / 4) __builtin_prefetch(far + offsets[row] + at);
    }
    Vec sums[kRows][kVectors];
    sum_tile<Terms>(product, first_row, cursor, sums);
    if (!Part::kIsFree && product.columns == kWidth) {
      store_tile(product, offsets, Part(kLanes), sums);
    } else {
      store_tile(product, offsets, Part(product.columns - (kWidth - kLanes)), sums);
    }
    if (runs_after_store(product.epilogue.activation)) {
      const Rows<float>& c = product.c;
      activate(product.epilogue.activation,
               c.offsets != nullptr ? Rows<float>{c.first, 0, c.offsets + first_row}
                                    : Rows<float>{c.first + offsets[0], c.stride},
               kRows, product.columns);
    }
  }
}

using Tile = void (*)(const PanelProduct&, int64_t, int64_t, Cursor&);

template <class Terms, int kVectors, int kRows = tile_rows(kVectors)>
Tile tile_of(int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_of<Terms, kVectors, kRows - 1>(rows);
  }
  return multiply_tiles<Terms, kRows, kVectors>;
}

template <class Terms, int kVectors = kPanelVectors>
void multiply_panel(const PanelProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.columns <= int64_t{kVectors - 1} * kLanes) return multiply_panel<Terms, kVectors - 1>(product);
  }
  // Tiles of nearly equal height leave no thin, slow one at the end.
  const int64_t tiles = (product.rows + tile_rows(kVectors) - 1) / tile_rows(kVectors);
  const int64_t height = product.rows / tiles;
  const int64_t taller = product.rows % tiles;
  const int64_t chunks = product.depth == 1 ? (product.segment_count + kChunk - 1) / kChunk
                                            : product.segment_count * ((product.depth + kChunk - 1) / kChunk);
  Cursor cursor(product.next_b, product.next_a, tiles * chunks);
  if (taller > 0) tile_of<Terms, kVectors>(height + 1)(product, 0, taller, cursor);
  tile_of<Terms, kVectors>(height)(product, taller * (height + 1), tiles - taller, cursor);
}

}  // namespace kiln::kernels::KILN_ISA
