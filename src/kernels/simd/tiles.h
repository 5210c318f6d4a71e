#pragma once

#include "kernels/simd/formats.h"
#include "kernels/simd/functions.h"
#include "kernels/simd/prefetcher.h"

// The register tile of a matrix product. Its `Compute` type says how one word of A and a vector of B's add to a vector
// of sums: `Sums`, which is `Vec` or `Ints`, `repeat(word)` and `add(sums, a, b)`.
namespace kiln::kernels::KILN_ISA {

// The sums, one row of the panel and one element of A must fit in the registers.
constexpr int kPanelVectors = kRegisters / 8;
// Eight sums hide the latency of two FMA pipes, and more row pointers would not stay in registers.
constexpr int kMaxTileRows = 8;
constexpr int tile_rows(int vectors) { return vectors == kPanelVectors ? 6 : kMaxTileRows; }

// The fewest steps of the depth between two requests for memory: about 200 cycles.
constexpr int64_t kLeastChunk = 64 / kPanelVectors;

// A core that shares its front end with another thread issues barely more instructions than the tile's own. So the
// usual product has code with no others: it is *plain* if its panel is packed and whole, a row of A runs along the
// depth, and the rows of C are evenly spaced.
constexpr int kPlainSteps = 4;

KILN_INLINE bool is_plain(const PanelProduct& product, int64_t width) {
  return product.columns == width && product.b_stride == width && product.a_step == 1 && product.c.offsets == nullptr;
}

KILN_INLINE Rows<const float> rows_of_a(const PanelProduct& product) {
  return {static_cast<const float*>(product.a.first), product.a.stride, product.a.offsets};
}

/// The epilogue of a kernel whose sums are in memory: those of some rows and columns of C, in whole vectors. Integer
/// sums have yet to lose what the zero point added.
void store_sums(const PanelProduct& product, Range rows, Range columns, Rows<const float> sums, bool are_integers);

/// Where the `kRows` rows from `first` on start, as offsets.
template <int kRows, bool kIsEven, class T, class Body>
KILN_INLINE void each_row(const Rows<T>& rows, int64_t first, Body body) {
  const int64_t stride = rows.stride;
  int64_t offset = first * stride;
  KILN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (kIsEven) offset = opaque(row == 0 ? offset : offset + stride);
    body(row, kIsEven ? offset : rows.offsets[first + row]);
  }
}

template <class Sums, int kRows, int kVectors, class Body>
KILN_INLINE void each_sum(Sums (&sums)[kRows][kVectors], Part last, Body body) {
  KILN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    KILN_UNROLL
    for (int v = 0; v < kVectors; ++v) body(sums[row][v], row, v * kLanes, v == kVectors - 1 ? last : Part(kLanes));
  }
}

/// `each_c(body)` calls `body(row, offset)` for the tile's rows of C.
template <int kRows, int kVectors, class EachRow>
KILN_INLINE void store_tile(const PanelProduct& product, EachRow each_c, Part last, Vec (&sums)[kRows][kVectors]) {
  const Epilogue& epilogue = product.epilogue;
  const auto each = [&](auto body) __attribute__((always_inline)) { each_sum(sums, last, body); };
  const auto each_place = [&](auto* first, auto body) __attribute__((always_inline)) {
    each_c([&](int row, int64_t offset) __attribute__((always_inline)) {
      KILN_UNROLL
      for (int64_t v = 0; v < kVectors; ++v)
        body(sums[row][v], first + offset + v * kLanes, v == kVectors - 1 ? last : Part(kLanes));
    });
  };
  const auto add = [](Vec& sum, const float* from, Part part) { sum += part.load(from); };
  if (epilogue.scale != 1) each([&](Vec& sum, int, int, Part) { sum *= epilogue.scale; });
  if (epilogue.scales != nullptr)
    each([&](Vec& sum, int, int column, Part part) { sum *= part.load(epilogue.scales + column); });
  if (product.accumulate) each_place(product.c.first, add);
  if (epilogue.bias != nullptr)
    each([&](Vec& sum, int, int column, Part part) { add(sum, epilogue.bias + column, part); });
  if (epilogue.addend != nullptr) each_place(epilogue.addend, add);
  if (epilogue.activation == Activation::Clamp)
    each([&](Vec& sum, int, int, Part) { sum = clamp(sum, splat(epilogue.min), splat(epilogue.max)); });
  each_place(product.c.first, [](Vec& sum, float* to, Part part) { part.store(to, sum); });
}

KILN_INLINE Vec repeat_word(const float* word) {
  int32_t bits = 0;
  __builtin_memcpy(&bits, word, sizeof bits);
  return from_bits(Ints{} + bits);
}

/// Integer sums start at minus what the number that stands for zero will add to them.
template <class Sums>
KILN_INLINE Sums first_sums(const PanelProduct& product, int64_t column) {
  if constexpr (__is_same(Sums, Ints)) {
    if (product.zero_point != 0)
      return bits_of(load(reinterpret_cast<const float*>(product.column_sums + column))) * -product.zero_point;
  }
  return Sums{};
}

template <class Compute, bool kIsPlain, int kRows, int kVectors>
KILN_INLINE void sum_tile(const PanelProduct& product, int64_t first_row, Prefetcher& prefetcher,
                          typename Compute::Sums (&sums)[kRows][kVectors]) {
  const float* a[kRows];
  const auto point = [&](int row, int64_t offset) { a[row] = static_cast<const float*>(product.a.first) + offset; };
  if (product.a.offsets == nullptr) {
    each_row<kRows, true>(product.a, first_row, point);
  } else {
    each_row<kRows, false>(product.a, first_row, point);
  }
  each_sum(sums, Part(kLanes), [&](auto& sum, int row, int column, Part) {
    sum = row == 0 ? first_sums<typename Compute::Sums>(product, column) : sums[0][column / kLanes];
  });
  const auto* b = static_cast<const float*>(product.b);
  const int64_t a_step = kIsPlain ? 1 : product.a_step;
  const int64_t b_stride = kIsPlain ? int64_t{kVectors} * kLanes : product.b_stride;
  int64_t at = 0;
  const auto take = [&](int steps) __attribute__((always_inline)) {
    at = opaque(at);
    b = opaque(b);
    KILN_UNROLL
    for (int step = 0; step < steps; ++step) {
      Vec weights[kVectors];
      KILN_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) weights[v] = in_register(load(b + step * b_stride + v * kLanes));
      KILN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vec x = Compute::repeat(a[row] + at + step * a_step);
        KILN_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[row][v] = Compute::add(sums[row][v], x, weights[v]);
      }
    }
    at += steps * a_step;
    b += steps * b_stride;
  };
  const int64_t* segment = product.segments;
  const int64_t* const last = segment + product.segment_count;
  if (product.depth == 1) {
    while (segment < last) {
      prefetcher.advance();
      const int64_t* const end = segment + smaller(prefetcher.chunk(), last - segment);
      do {
        at = *segment;
        take(1);
      } while (++segment < end);
    }
  } else {
    for (; segment < last; ++segment) {
      at = *segment;
      for (int64_t left = product.depth; left > 0;) {
        prefetcher.advance();
        int64_t steps = opaque(smaller(left, prefetcher.chunk()));
        left -= steps;
        for (; kIsPlain && steps >= kPlainSteps; steps = opaque(steps - kPlainSteps)) take(kPlainSteps);
        for (; steps > 0; steps = opaque(steps - 1)) take(1);
      }
    }
  }
}

template <int kRows, int kVectors, class EachRow>
KILN_INLINE void store_integers(const PanelProduct& product, EachRow each_c, Ints (&sums)[kRows][kVectors]) {
  const auto each_place = [&](auto body) __attribute__((always_inline)) {
    each_c([&](int row, int64_t offset) __attribute__((always_inline)) {
      KILN_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) body(sums[row][v], product.c.first + offset + v * kLanes);
    });
  };
  if (product.accumulate)
    each_place([](Ints& sum, const float* from) { sum = wrapping_sum(sum, bits_of(load(from))); });
  each_place([](Ints& sum, float* to) { store(to, from_bits(sum)); });
}

template <class Compute, bool kIsPlain, int kRows, int kVectors>
[[gnu::flatten]] void multiply_tiles(const PanelProduct& product, int64_t first_row, int64_t count,
                                     Prefetcher& prefetcher) {
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  // So that a call of the activation has as many vectors to work on, whatever their width.
  constexpr int64_t kActivatedRows = int64_t{kRows} * (16 / (kPanelVectors * kPanelVectors));
  const Rows<float>& c = product.c;
  const int64_t end = first_row + count * kRows;
  for (int64_t activated = first_row; first_row < end;) {
    int64_t offsets[kRows];
    KILN_UNROLL
    for (int row = 0; row < kRows && !kIsPlain; ++row) offsets[row] = row_at(c, first_row + row) - c.first;
    const auto each_c = [&](auto body) __attribute__((always_inline)) {
      each_row<kRows, kIsPlain>(Rows<float>{c.first, c.stride, offsets}, kIsPlain ? first_row : 0, body);
    };
    // What lies beside this tile is the next panel's, which has longer to arrive.
    if (!product.c_is_near) {
      const float* const far = product.epilogue.addend != nullptr ? product.epilogue.addend : c.first;
      each_c([&](int, int64_t offset) {
        KILN_UNROLL
        for (int64_t at = 0; at < 2 * kWidth; at += kLineBytes / 4) __builtin_prefetch(far + offset + at);
      });
    }
    typename Compute::Sums totals[kRows][kVectors];
    sum_tile<Compute, kIsPlain>(product, first_row, prefetcher, totals);
    if constexpr (requires { Compute::kMayKeepIntegers; }) {
      if (product.keeps_integers) {
        store_integers(product, each_c, totals);
        first_row += kRows;
        continue;
      }
    }
    Vec sums[kRows][kVectors];
    each_sum(totals, Part(kLanes), [&](auto& total, int row, int column, Part) {
      sums[row][column / kLanes] = __builtin_convertvector(total, Vec);
    });
    // Low tiles are too rare to be worth an epilogue of their own.
    if constexpr (!kIsPlain && kRows < tile_rows(kVectors) - 1) {
      store_sums(product, {first_row, first_row + kRows}, {0, product.columns},
                 {reinterpret_cast<const float*>(sums), kWidth}, false);
      first_row += kRows;
      continue;
    }
    if (kIsPlain || (!Part::kIsFree && product.columns == kWidth)) {
      store_tile(product, each_c, Part(kLanes), sums);
    } else {
      store_tile(product, each_c, Part(product.columns - (kWidth - kLanes)), sums);
    }
    first_row += kRows;
    if (runs_after_store(product.epilogue.activation) &&
        (first_row == end || first_row - activated == kActivatedRows)) {
      activate(product.epilogue.activation,
               c.offsets != nullptr ? Rows<float>{c.first, 0, c.offsets + activated}
                                    : Rows<float>{c.first + activated * c.stride, c.stride},
               first_row - activated, product.columns);
      activated = first_row;
    }
  }
}

using Tile = void (*)(const PanelProduct&, int64_t, int64_t, Prefetcher&);

template <class Compute, int kVectors, int kRows = tile_rows(kVectors)>
Tile tile_of(int64_t rows, bool plain) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_of<Compute, kVectors, kRows - 1>(rows, plain);
  }
  // The others are too rare to be worth their size.
  if constexpr (kRows >= 4 && (kVectors == kPanelVectors || kPanelVectors == 2)) {
    if (plain) return multiply_tiles<Compute, true, kRows, kVectors>;
  }
  return multiply_tiles<Compute, false, kRows, kVectors>;
}

template <class Compute, int kVectors = kPanelVectors>
void multiply_panel(const PanelProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.columns <= int64_t{kVectors - 1} * kLanes) return multiply_panel<Compute, kVectors - 1>(product);
  }
  // Tiles of nearly equal height leave no thin, slow one at the end.
  const int64_t tiles = (product.rows + tile_rows(kVectors) - 1) / tile_rows(kVectors);
  const int64_t height = product.rows / tiles;
  const int64_t taller = product.rows % tiles;
  const bool plain = is_plain(product, int64_t{kVectors} * kLanes);
  const bool gathers = product.depth == 1;
  Prefetcher prefetcher(product.next_b, product.next_a, gathers ? tiles : tiles * product.segment_count,
                        gathers ? product.segment_count : product.depth, kLeastChunk);
  if (taller > 0) tile_of<Compute, kVectors>(height + 1, plain)(product, 0, taller, prefetcher);
  tile_of<Compute, kVectors>(height, plain)(product, taller * (height + 1), tiles - taller, prefetcher);
}

/// How many vector instructions start in a cycle, where a step of a product takes several.
#if defined(KILN_AVX2)
constexpr double kIssueWidth = 3;
#else
constexpr double kIssueWidth = 2;
#endif
/// Steps in a cycle, for steps of this many instructions.
constexpr double steps_per_cycle(int instructions) { return instructions == 1 ? 2 : kIssueWidth / instructions; }

/// Adds a kernel to the table, with the panels that all kernels share.
KILN_INLINE MatrixKernel& describe(Microkernels& table, const char* name, Format input, Format weights,
                                   void (*multiply)(const PanelProduct&), int instructions = 1) {
  const int depths = info(weights).per_word();
  return table.matrix_kernels[table.matrix_kernel_count++] = {.name = name,
                                                              .input = input,
                                                              .weights = weights,
                                                              .tile_rows = tile_rows(kPanelVectors),
                                                              .tile_columns = kPanelVectors * kLanes,
                                                              .column_alignment = kLanes,
                                                              .depth_alignment = depths,
                                                              .rate = steps_per_cycle(instructions) * kLanes * depths,
                                                              .multiply = multiply};
}

KILN_INLINE void use_bfloat16_packers(MatrixKernel& kernel) {
  kernel.pack_input = round_to_pairs;
  kernel.pack_weights = round_weights_to_pairs;
  kernel.widen_weights = widen_to_bfloat16;
}

}  // namespace kiln::kernels::KILN_ISA
