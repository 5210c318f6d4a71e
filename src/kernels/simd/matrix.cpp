#include "kernels/simd/functions.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// The sums, one row of the panel and one element of A must fit in the registers: 32 with 16 lanes, else 16.
constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
// Eight sums hide the latency of two FMA pipes, and more row pointers would not stay in registers.
constexpr int kMaxTileRows = 8;
constexpr int tile_rows(int vectors) { return vectors == kPanelVectors ? 6 : kMaxTileRows; }

constexpr int64_t kLineBytes = 64;

// A tile asks for one line at each step of the depth, which spreads the next panel's traffic under the arithmetic.
struct Cursor {
  const char* next;
  int64_t step;
};

template <int kRows, int kVectors>
KILN_INLINE void store_tile(const PanelProduct& product, int64_t first_row, Vec (&sums)[kRows][kVectors]) {
  const Epilogue epilogue = product.epilogue;
  const Part last(product.columns - int64_t{kVectors - 1} * kLanes);
  const auto each_vector = [&](auto body) __attribute__((always_inline)) {
    KILN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      KILN_UNROLL
      for (int v = 0; v < kVectors; ++v) body(sums[row][v], row, v * kLanes, v == kVectors - 1 ? last : Part(kLanes));
    }
  };
  int64_t offsets[kRows];
  float* const c = product.c.first;
  KILN_UNROLL
  for (int row = 0; row < kRows; ++row) offsets[row] = row_at(product.c, first_row + row) - c;
  if (epilogue.scale != 1) each_vector([&](Vec& sum, int, int, Part) { sum *= epilogue.scale; });
  if (product.accumulate) {
    each_vector([&](Vec& sum, int row, int column, Part part) { sum += part.load(c + offsets[row] + column); });
  }
  if (epilogue.bias != nullptr) {
    each_vector([&](Vec& sum, int, int column, Part part) { sum += part.load(epilogue.bias + column); });
  }
  if (epilogue.addend != nullptr) {
    each_vector(
        [&](Vec& sum, int row, int column, Part part) { sum += part.load(epilogue.addend + offsets[row] + column); });
  }
  if (epilogue.activation == Activation::Clamp) {
    each_vector([&](Vec& sum, int, int, Part) { sum = clamp(sum, splat(epilogue.min), splat(epilogue.max)); });
  }
  each_vector([&](Vec& sum, int row, int column, Part part) { part.store(c + offsets[row] + column, sum); });
  if (runs_after_store(epilogue.activation)) {
    for (int64_t offset : offsets) activate(epilogue.activation, c + offset, product.columns);
  }
}

template <int kRows, int kVectors>
[[gnu::flatten]] void multiply_tile(const PanelProduct& product, int64_t first_row, Cursor prefetch) {
  const float* a[kRows];
  Vec sums[kRows][kVectors];
  KILN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    a[row] = row_at(product.a, first_row + row);
    KILN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[row][v] = Vec{};
  }
  // An addend may be far away, as weights under an update are; by the end of the sums it will have arrived.
  for (int row = 0; row < kRows && product.epilogue.addend != nullptr; ++row) {
    const float* addend = product.epilogue.addend + (row_at(product.c, first_row + row) - product.c.first);
    KILN_UNROLL
    for (int64_t at = 0; at < int64_t{kVectors} * kLanes; at += kLineBytes / 4) __builtin_prefetch(addend + at);
  }
  const float* b = product.b;
  const int64_t a_step = product.a_step;
  const int64_t b_stride = product.b_stride;
  for (int64_t segment = 0; segment < product.segment_count; ++segment) {
    int64_t at = product.segments[segment];
    for (int64_t left = product.depth; left > 0; --left, at += a_step, b += b_stride, prefetch.next += prefetch.step) {
      __builtin_prefetch(prefetch.next, 0, 2);
      Vec weights[kVectors];
      KILN_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) weights[v] = load(b + v * kLanes);
      KILN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vec x = splat(a[row][at]);
        KILN_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[row][v] += x * weights[v];
      }
    }
  }
  store_tile(product, first_row, sums);
}

using Tile = void (*)(const PanelProduct&, int64_t, Cursor);

template <int kVectors, int kRows = tile_rows(kVectors)>
Tile tile_of(int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_of<kVectors, kRows - 1>(rows);
  }
  return multiply_tile<kRows, kVectors>;
}

template <int kVectors = kPanelVectors>
void multiply_panel(const PanelProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.columns <= int64_t{kVectors - 1} * kLanes) return multiply_panel<kVectors - 1>(product);
  }
  const Prefetch& ahead = product.prefetch;
  const int64_t tiles = (product.rows + tile_rows(kVectors) - 1) / tile_rows(kVectors);
  const int64_t steps = product.depth * product.segment_count;
  const int64_t step = ahead.count == 1 && steps > 0 ? smaller(kLineBytes, (ahead.bytes - 1) / (tiles * steps) + 1) : 0;
  // Tiles of nearly equal height leave no thin, slow one at the end.
  const int64_t height = product.rows / tiles;
  const int64_t taller = product.rows % tiles;
  const Tile multiply[] = {tile_of<kVectors>(height), tile_of<kVectors>(height + 1)};
  for (int64_t tile = 0, row = 0; tile < tiles; row += height + (tile < taller ? 1 : 0), ++tile) {
    Cursor cursor{reinterpret_cast<const char*>(product.b), 0};
    const int64_t done = ahead.count == 1 ? tile * steps * step : tile * kLineBytes;
    if (done < ahead.bytes)
      cursor = {static_cast<const char*>(ahead.first) + done, ahead.count == 1 ? step : ahead.stride};
    multiply[tile < taller ? 1 : 0](product, row, cursor);
  }
}

}  // namespace

void add_matrix_kernels(Microkernels& table) {
  table.panel_vectors = kPanelVectors;
  table.tile_rows = tile_rows(kPanelVectors);
  table.multiply_panel = multiply_panel<>;
}

}  // namespace kiln::kernels::KILN_ISA
