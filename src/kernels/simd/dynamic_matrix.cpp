// Products whose input is rounded as it comes, to bytes with a scale for each row and group of depths. The weights are
// read in the one packing that all kernels share, so a few rows cost little more than one.
#include "kernels/simd/dot_products.h"
#include "kernels/simd/table.h"
#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {

#if defined(KILN_BYTE_PRODUCTS)
namespace {

// The sums of a group are in registers, and their scaled totals in L1.
constexpr int kTileRows = kRegisters == 16 ? 4 : 5;
// The words before a group's bytes.
constexpr int64_t kHeader = 2;

// A `Dot` type says how a part of a word of weights meets a word of the input. One of the two must be unsigned on x86.

// Here the input is: it has 128 added, and so each sum starts at minus 128 times the sum of its weights.
template <Ints kAdd(Ints, Vec, Vec)>
struct ByteDot {
  static constexpr Format kWeights = Format::Int8;
  static constexpr int64_t kGroup = 64;
  static constexpr bool kHasWholeGroups = false;
  static constexpr int kParts = 1;
  static constexpr uint32_t kInputOffset = kByteInput == Format::UInt8 ? 128 : 0;

  KILN_INLINE static Vec part_of(Vec word, int /*part*/) { return word; }
  KILN_INLINE static int32_t compensation_for(int32_t /*input_sum*/) { return 0; }
  KILN_INLINE static Ints add(Ints sums, Vec x, Vec weights) { return kAdd(sums, x, weights); }
  KILN_INLINE static Ints total_of(Ints sums) { return sums; }
};

// Here the weights have 8 added, and so each sum starts at minus 8 times the sum of its input. The low nibbles of a
// word are its even depths, and the input is in that order too.
struct NibbleDot {
  static constexpr Format kWeights = Format::Int4;
  static constexpr int64_t kGroup = 32;
  static constexpr bool kHasWholeGroups = true;
  static constexpr int kParts = 2;
  static constexpr uint32_t kInputOffset = 0;

  KILN_INLINE static Vec part_of(Vec word, int part) {
    return __builtin_bit_cast(Vec, (__builtin_bit_cast(Unsigned, word) ^ 0x88888888) >> (4 * part) & 0x0f0f0f0f);
  }
  KILN_INLINE static int32_t compensation_for(int32_t input_sum) { return -8 * input_sum; }
  KILN_INLINE static Ints add(Ints sums, Vec x, Vec weights) { return add_byte_products(sums, weights, x); }
  KILN_INLINE static Ints total_of(Ints sums) { return sums; }
};

#if defined(KILN_X86)
// Without VNNI, a whole group's products fit in the two 16-bit halves of a word, which share the compensation.
struct ShortNibbleDot : NibbleDot {
  KILN_INLINE static int32_t compensation_for(int32_t input_sum) {
    return static_cast<int32_t>((static_cast<uint32_t>(-4 * input_sum) & 0xffff) * 0x10001);
  }
  KILN_INLINE static Ints add(Ints sums, Vec x, Vec weights) {
    Ints products;
    asm volatile("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(weights), "v"(x));
    return sums;
  }
  KILN_INLINE static Ints total_of(Ints sums) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "m"(*reinterpret_cast<const Ints*>(kPairsOfOnes)));
    return sums;
  }
};
#endif

// A group that holds signed bytes already is taken as it is, so that a model's own rounding is the only one.
template <int kVectors>
KILN_INLINE bool are_bytes(const Vec (&values)[kVectors], float largest) {
  if (!(largest <= 128) || largest + kRounder - kRounder != largest) return false;
  Vec errors{};
  for (const Vec& value : values)
    errors += magnitude(clamp(value + kRounder - kRounder, splat(-128.0F), splat(127.0F)) - value);
  return sum_of_lanes(errors) == 0;
}
// The same over weights whose parts have been written out as words of their own.
template <class Dot>
struct Unpacked : Dot {
  static constexpr Format kWeights = Format::Int8;
  static constexpr int kParts = 1;
  KILN_INLINE static Vec part_of(Vec word, int /*part*/) { return word; }
};

template <class Dot>
KILN_INLINE void quantize_group(const float* from, int64_t count, float* to) {
  constexpr int kVectors = Dot::kGroup / kLanes;
  Vec values[kVectors];
  Ints top = bits_of(splat(1e-30F));  // magnitudes as integers, which puts NaN above infinity
  KILN_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    const int64_t left = count - v * kLanes;
    values[v] = left >= kLanes ? load(from + v * kLanes) : (left > 0 ? Part(left).load(from + v * kLanes) : Vec{});
    const Ints size = bits_of(magnitude(values[v]));
    top = size > top ? size : top;
  }
  float largest = fold_lanes(from_bits(top), [](Vec a, Vec b) { return bits_of(a) > bits_of(b) ? a : b; });
  if (are_bytes(values, largest)) largest = 127;
  const float factor = 127 / largest;
  Vec total{};
  auto* bytes = reinterpret_cast<char*>(to + kHeader);
  KILN_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    const Vec shifted = values[v] * factor + kRounder;
    if (Dot::kParts > 1) total += shifted - kRounder;
    const auto numbers = narrowed<uint8_t>(__builtin_bit_cast(Unsigned, shifted) + Dot::kInputOffset);
    __builtin_memcpy(bytes + v * kLanes, &numbers, sizeof numbers);
  }
  for (int64_t at = 0; Dot::kParts > 1 && at < Dot::kGroup; at += 16) {
    using Bytes = char __attribute__((vector_size(16)));
    Bytes some;
    __builtin_memcpy(&some, bytes + at, sizeof some);
    some = __builtin_shufflevector(some, some, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    __builtin_memcpy(bytes + at, &some, sizeof some);
  }
  // A group that is not finite gets a scale of NaN, which then reaches all that it should.
  const bool is_finite = largest < kInfinity;
  const int32_t compensation =
      Dot::compensation_for(Dot::kParts > 1 && is_finite ? static_cast<int32_t>(sum_of_lanes(total)) : 0);
  to[0] = is_finite ? largest * (1.0F / 127) : __builtin_nanf("");
  __builtin_memcpy(to + 1, &compensation, sizeof compensation);
}

template <class Dot>
[[gnu::flatten]] void quantize(const InputRows& request) {
  const InputRows block = request;
  for (int64_t row = 0; row < block.rows; ++row) {
    const float* from = row_at(block.from, row);
    float* to = row_of_words(block.to, row);
    int64_t left = block.columns;
    for (; left >= Dot::kGroup; left -= Dot::kGroup, from += Dot::kGroup, to += kHeader + Dot::kGroup / 4)
      quantize_group<Dot>(from, Dot::kGroup, to);
    if (left > 0) quantize_group<Dot>(from, left, to);
  }
}

// Of packed rows.
template <class Dot>
KILN_INLINE int64_t steps_in(int64_t depth) {
  constexpr int64_t kPerWord = info(Dot::kWeights).per_word();
  return Dot::kHasWholeGroups ? Dot::kGroup / kPerWord : (smaller(Dot::kGroup, depth) + kPerWord - 1) / kPerWord;
}

/// Calls `body(where it starts in a row of A, depths from there to its segment's end)`.
template <class Dot, class Body>
KILN_INLINE void each_group(const PanelProduct& product, Body body) {
  const int64_t depth = product.depth;
  const int64_t* segment = product.segments;
  const int64_t* const last = segment + product.segment_count - 1;
  for (int64_t first = *segment, left = depth;;) {
    body(first, left);
    first += kHeader + Dot::kGroup / 4;
    left -= Dot::kGroup;
    if (left > 0) continue;
    if (segment == last) return;
    first = *++segment;
    left = depth;
  }
}

// What the input's offset adds to each group's sums, negated.
template <class Dot, int kVectors>
void find_compensations(const DynamicProduct& request, Prefetcher& prefetcher) {
  const PanelProduct& product = request.product;
  const Vec offsets = __builtin_bit_cast(Vec, Unsigned{} + Dot::kInputOffset * 0x01010101);
  const auto* b = static_cast<const float*>(product.b);
  auto* to = reinterpret_cast<float*>(request.scratch);
  each_group<Dot>(product, [&](int64_t /*first*/, int64_t left) {
    prefetcher.advance();
    Ints sums[kVectors] = {};
    for (int64_t steps = steps_in<Dot>(left); steps > 0; --steps, b += product.b_stride) {
      KILN_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) sums[v] = Dot::add(sums[v], offsets, load(b + v * kLanes));
    }
    KILN_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) store(to + v * kLanes, from_bits(-sums[v]));
    to += int64_t{kVectors} * kLanes;
  });
}

// The same request over a copy of the panel in scratch memory.
template <class Dot, int kVectors>
DynamicProduct unpacked(DynamicProduct request) {
  PanelProduct& product = request.product;
  const auto* b = static_cast<const float*>(product.b);
  auto* to = reinterpret_cast<float*>(request.scratch);
  const int64_t steps = product.segment_count * product.depth / info(Dot::kWeights).per_word();
  for (int64_t step = 0, stride = product.b_stride; step < steps; ++step, b += stride) {
    KILN_UNROLL
    for (int64_t i = 0; i < int64_t{Dot::kParts} * kVectors; ++i, to += kLanes)
      store(to, Dot::part_of(load(b + i % kVectors * kLanes), static_cast<int>(i / kVectors)));
  }
  product.b = request.scratch;
  product.b_stride = int64_t{kVectors} * kLanes;
  return request;
}

template <class Dot, int kRows, int kVectors>
[[gnu::flatten]] void multiply_tile(const DynamicProduct& request, int64_t first_row, Prefetcher& prefetcher,
                                    float* totals) {
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  const PanelProduct& product = request.product;
  const PackedPanel panel = request.panel;
  const int64_t b_stride = product.b_stride;
  const float* a[kRows];
  KILN_UNROLL
  for (int row = 0; row < kRows; ++row) a[row] = row_at(rows_of_a(product), first_row + row);
  KILN_UNROLL
  for (int64_t i = 0; i < kRows * kWidth; i += kLanes) store(totals + i, Vec{});
  const auto* b = static_cast<const float*>(product.b);
  const auto* compensations = reinterpret_cast<const float*>(request.scratch);
  int64_t group = 0;
  int64_t within = 0;
  each_group<Dot>(product, [&](int64_t first, int64_t left) __attribute__((always_inline)) {
    prefetcher.advance();
    Ints sums[kRows][kVectors];
    each_sum(sums, Part(kLanes), [&](Ints& sum, int row, int column, Part) {
      sum = bits_of(Dot::kInputOffset != 0 ? load(compensations + column) : repeat_word(a[row] + first + 1));
    });
    compensations += kWidth;
    int64_t at = opaque(first + kHeader);
    const auto take = [&]() __attribute__((always_inline)) {
      KILN_UNROLL
      for (int part = 0; part < Dot::kParts; ++part, ++at) {
        Vec weights[kVectors];
        KILN_UNROLL
        for (int64_t v = 0; v < kVectors; ++v) weights[v] = in_register(Dot::part_of(load(b + v * kLanes), part));
        KILN_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Vec x = repeat_word(a[row] + at);
          KILN_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[row][v] = Dot::add(sums[row][v], x, weights[v]);
        }
      }
      b = opaque(b + b_stride);
    };
    int64_t steps = steps_in<Dot>(left);
    // A narrow tile's step is too short to hide its loop.
    for (; kRegisters == 16 && steps >= 4; steps -= 4) take(), take(), take(), take();
    for (; steps > 0; steps = kRegisters == 16 ? steps - 1 : opaque(steps - 1)) take();
    const auto add_up = [&](auto scaled) __attribute__((always_inline)) {
      each_sum(sums, Part(kLanes), [&](Ints& sum, int row, int column, Part) {
        float* total = totals + row * kWidth + column;
        const Vec value = scaled(__builtin_convertvector(Dot::total_of(sum), Vec), column);
        store(total, load(total) + value * splat(a[row][first]));
      });
    };
    if (panel.group_size == 0) return add_up([](Vec sum, int) { return sum; });
    Vec scales[kVectors];
    KILN_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) scales[v] = load_parameters(panel, panel.scales, group, v * kLanes);
    add_up([&](Vec sum, int column) { return sum * scales[column / kLanes]; });
    within += Dot::kGroup;
    if (within == panel.group_size) within = 0, ++group;
  });
}

using DynamicTile = void (*)(const DynamicProduct&, int64_t, Prefetcher&, float*);

template <class Dot, int kVectors, int kRows = kTileRows>
DynamicTile tile_for(int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_for<Dot, kVectors, kRows - 1>(rows);
  }
  return multiply_tile<Dot, kRows, kVectors>;
}

template <class Dot, int kVectors = kPanelVectors>
void multiply(const DynamicProduct& request) {
  const PanelProduct& product = request.product;
  if constexpr (kVectors > 1) {
    if (product.columns <= int64_t{kVectors - 1} * kLanes) return multiply<Dot, kVectors - 1>(request);
  }
  constexpr int64_t kWidth = int64_t{kVectors} * kLanes;
  constexpr int64_t kStoredRows = 4 * int64_t{kTileRows};
  const int64_t passes = (product.rows + kTileRows - 1) / kTileRows + (Dot::kInputOffset != 0 ? 1 : 0);
  Prefetcher prefetcher(product.next_b, product.next_a,
                        passes * product.segment_count * ((product.depth + Dot::kGroup - 1) / Dot::kGroup), 1, 1);
  if constexpr (Dot::kInputOffset != 0) find_compensations<Dot, kVectors>(request, prefetcher);
  alignas(64) float totals[kStoredRows * kWidth];
  // Unpacking once pays where several whole tiles would each do it.
  constexpr bool kMayUnpack = Dot::kParts > 1 && kVectors == kPanelVectors;
  const bool unpacks = kMayUnpack && product.rows >= 3 * int64_t{kTileRows};
  const DynamicProduct as_bytes = unpacks ? unpacked<Dot, kVectors>(request) : request;
  for (int64_t first = 0; first < product.rows; first += kStoredRows) {
    const int64_t end = smaller(first + kStoredRows, product.rows);
    int64_t row = first;
    if constexpr (kMayUnpack) {
      for (; unpacks && row + kTileRows <= end; row += kTileRows)
        multiply_tile<Unpacked<Dot>, kTileRows, kVectors>(as_bytes, row, prefetcher, totals + (row - first) * kWidth);
    }
    for (; row < end; row += kTileRows)
      tile_for<Dot, kVectors>(end - row)(request, row, prefetcher, totals + (row - first) * kWidth);
    store_sums(product, {first, end}, {0, product.columns}, {totals, kWidth}, false);
  }
}

// Unpacking the weights and scaling the sums cost a group about as much as `extra` more instructions for each row.
template <class Dot>
void add_kernel(Microkernels& table, int instructions, double extra, bool needs_bounded_pairs = false) {
  const double steps = static_cast<double>(Dot::kGroup) / 4;
  const double rate = steps_per_cycle(instructions) * kLanes * 4 * steps / (steps + extra / instructions);
  table.dynamic_kernels[table.dynamic_kernel_count++] = {Dot::kWeights,       Dot::kGroup,   rate,
                                                         needs_bounded_pairs, quantize<Dot>, multiply<Dot>};
}

}  // namespace

void add_dynamic_kernels(Microkernels& table, Extensions extensions) {
  if (extensions.byte_products) {
    add_kernel<ByteDot<add_byte_products>>(table, 1, 3);
    add_kernel<NibbleDot>(table, 1, 6);
    return;
  }
#if defined(KILN_X86)
  add_kernel<ByteDot<add_bounded_products>>(table, 3, 3, true);
  add_kernel<ShortNibbleDot>(table, 2, 8);
#endif
}
#else
void add_dynamic_kernels(Microkernels& /*table*/, Extensions /*extensions*/) {}
#endif

}  // namespace kiln::kernels::KILN_ISA
