#pragma once

#include "kernels/simd/formats.h"

// The eight tile registers of Intel's AMX. The instructions are written as assembly, since the compiler's own forms do
// not all say that they read memory. The tests' generic vectors have a model of them instead.
namespace kiln::kernels::KILN_ISA::amx {

constexpr int kTiles = 8;
constexpr int kRows = 16;
constexpr int kWords = 16;

struct alignas(64) Configuration {
  uint8_t palette = 1;
  uint8_t start_row = 0;
  uint8_t reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};
static_assert(sizeof(Configuration) == 64);

#if defined(KILN_AVX512)

KILN_INLINE void configure(const Configuration& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
KILN_INLINE void release() { asm volatile("tilerelease" ::); }

template <int kTile>
KILN_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}
template <int kTile>
KILN_INLINE void load(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
KILN_INLINE void store(float* to, int64_t stride) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}
/// Unsigned bytes by signed ones, or bfloat16 by bfloat16.
template <bool kTakesBytes, int kC, int kA, int kB>
KILN_INLINE void multiply() {
  if constexpr (kTakesBytes) {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kC), "i"(kA), "i"(kB));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kC), "i"(kA), "i"(kB));
  }
}

#else

struct Model {
  bool is_configured = false;
  Configuration shapes;
  Vec tiles[kTiles][kRows];
};
inline thread_local Model model;
static_assert(kLanes == kWords);

// Where the CPU would fault.
inline void expect(bool holds) {
  if (!holds) __builtin_trap();
}

inline void configure(const Configuration& shapes) {
  expect(shapes.palette == 1 && shapes.start_row == 0);
  for (const uint8_t byte : shapes.reserved) expect(byte == 0);
  for (int tile = 0; tile < 16; ++tile) {
    expect(shapes.rows[tile] <= (tile < kTiles ? kRows : 0) && shapes.row_bytes[tile] <= kWords * kFloatBytes &&
           (shapes.rows[tile] == 0) == (shapes.row_bytes[tile] == 0));
  }
  model = {true, shapes, {}};
}
inline void release() { model.is_configured = false; }

inline int words_of(int tile) {
  expect(model.is_configured && model.shapes.rows[tile] > 0 && model.shapes.row_bytes[tile] % 4 == 0);
  return model.shapes.row_bytes[tile] / 4;
}

template <int kTile>
void clear() {
  words_of(kTile);
  for (Vec& row : model.tiles[kTile]) row = Vec{};
}
template <int kTile>
void load(const float* from, int64_t stride) {
  clear<kTile>();
  for (int row = 0; row < model.shapes.rows[kTile]; ++row)
    __builtin_memcpy(&model.tiles[kTile][row], from + row * stride, words_of(kTile) * kFloatBytes);
}
template <int kTile>
void store(float* to, int64_t stride) {
  const int words = words_of(kTile);
  for (int row = 0; row < model.shapes.rows[kTile]; ++row)
    __builtin_memcpy(to + row * stride, &model.tiles[kTile][row], words * kFloatBytes);
}

inline Vec flushed(Vec x) { return magnitude(x) < 0x1p-126F ? with_sign_of(x, Vec{}) : x; }

inline void multiply_tiles(bool takes_bytes, int c, int a, int b) {
  const uint8_t* rows = model.shapes.rows;
  expect(c != a && c != b && a != b && rows[c] == rows[a] && words_of(a) == rows[b] && words_of(c) == words_of(b));
  for (int row = 0; row < rows[c]; ++row) {
    Vec& sums = model.tiles[c][row];
    Vec halves[2] = {};
    for (int k = 0; k < rows[b]; ++k) {
      const Vec x = from_bits(Ints{} + bits_of(model.tiles[a][row])[k]);
      const Vec weights = model.tiles[b][k];
      for (int i = 0; takes_bytes && i < 4; ++i)
        sums = from_bits(
            wrapping_sum(bits_of(sums), integer_of<Format::UInt8>(x, i) * integer_of<Format::Int8>(weights, i)));
      for (int i = 0; !takes_bytes && i < 2; ++i)
        halves[i] = flushed(halves[i] + flushed(number_of<Format::BFloat16>(x, i)) *
                                            flushed(number_of<Format::BFloat16>(weights, i)));
    }
    if (!takes_bytes) sums = flushed(flushed(sums) + flushed(halves[0] + halves[1]));
  }
}

template <bool kTakesBytes, int kC, int kA, int kB>
void multiply() {
  multiply_tiles(kTakesBytes, kC, kA, kB);
}

#endif

}  // namespace kiln::kernels::KILN_ISA::amx
