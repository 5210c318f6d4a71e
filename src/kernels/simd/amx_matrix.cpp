// Products on AMX tiles: of bytes, of bfloat16, and of float32 as sums of bfloat16 parts. A panel's rows of words are
// already the layout that a tile of B wants, and A is read where it lies.
#include "kernels/simd/table.h"
#include "kernels/simd/tiles.h"

#if defined(KILN_AVX512) || defined(KILN_IMITATE_AMX)
#include "kernels/simd/amx.h"

namespace kiln::kernels::KILN_ISA {
namespace {

using amx::kRows;
using amx::kWords;

// Two tiles of each operand make four of sums, which needs one load for each product.
constexpr int kFirstA = 4;
constexpr int kFirstB = 6;
constexpr int64_t kBlockColumns = 2 * int64_t{kWords};

// The rows of A that one tile holds. A tile's rows are evenly spaced, and those of a convolution are so but for gaps at
// the image's edges. The tile then takes in the gaps too, and their sums are dropped.
struct Strip {
  Range rows;
  const float* first;
  /// Zero if the rows must be copied, since the tile would reach outside A.
  int64_t stride;
  /// Where each row's sums are, in the tile's block of them.
  int64_t places[kRows];
};

Strip strip_at(const PanelProduct& product, int64_t first) {
  const Rows<const float> a = rows_of_a(product);
  Strip strip{{first, first}, nullptr, 0, {}};
  if (first == product.rows) return strip;
  const int64_t pair = smaller(first, product.rows - 2);
  const int64_t stride = pair >= 0 ? row_at(a, pair + 1) - row_at(a, pair) : 0;
  const float* const start = row_at(a, first);
  if (stride > 0) {
    // The last rows' tile starts earlier.
    const int64_t room = (row_at(a, product.rows - 1) - start) / stride;
    const int64_t skipped = room >= kRows - 1 ? 0 : kRows - 1 - room;
    if (room >= 0 && skipped * stride <= start - row_at(a, 0)) {
      for (int64_t line = skipped; line < kRows && strip.rows.end < product.rows; ++line) {
        if (row_at(a, strip.rows.end) - start == (line - skipped) * stride)
          strip.places[strip.rows.end++ - first] = line * kBlockColumns;
      }
      strip.first = start - skipped * stride;
      strip.stride = stride;
      // Short lines fill a tile better as a copy.
      if (2 * (strip.rows.end - first) > smaller(kRows, product.rows - first)) return strip;
    }
  }
  strip = {{first, smaller(first + kRows, product.rows)}, nullptr, 0, {}};
  for (int64_t line = 0; line < kRows; ++line) strip.places[line] = line * kBlockColumns;
  return strip;
}

// Products of two parts, from the smallest up. From one to the next, only one operand changes.
struct Term {
  int a;
  int b;
};
constexpr Term kTerms[3][6] = {{{0, 0}}, {{1, 0}, {0, 0}, {0, 1}}, {{2, 0}, {1, 0}, {1, 1}, {0, 1}, {0, 2}, {0, 0}}};

template <bool kTakesBytes, int kParts>
class TileProduct {
 public:
  explicit TileProduct(const PanelProduct& product)
      : product_(product),
        steps_((product.depth + kWords - 1) / kWords),
        // Equal steps seldom leave a rest.
        step_words_(steps_ > 0 ? (product.depth + steps_ - 1) / steps_ : 1),
        prefetcher_(product.next_b, product.next_a,
                    (product.rows + 2 * kRows - 1) / (2 * kRows) *
                        ((product.columns + kBlockColumns - 1) / kBlockColumns) * product.segment_count * steps_,
                    1, 1) {}

  void run() {
    // Another library may have used this thread's tiles since the last call.
    amx::Configuration shapes;
    for (int tile = 0; tile < amx::kTiles; ++tile) {
      shapes.rows[tile] = static_cast<uint8_t>(tile >= kFirstB ? step_words_ : kRows);
      shapes.row_bytes[tile] = static_cast<uint16_t>((tile / 2 == kFirstA / 2 ? step_words_ : kWords) * kFloatBytes);
    }
    amx::configure(shapes);
    for (int64_t row = 0; row < product_.rows;) {
      const Strip upper = strip_at(product_, row);
      const Strip lower = strip_at(product_, upper.rows.end);
      for (int64_t column = 0; column < product_.columns; column += kBlockColumns)
        run_block(upper, lower, {column, smaller(column + kBlockColumns, product_.columns)});
      row = lower.rows.end;
    }
    amx::release();
  }

 private:
  // A step with fewer `words` goes through a copy that ends in zeros.
  template <int kTile>
  KILN_INLINE void load_a(const Strip& strip, int64_t at, int64_t words) {
    if (strip.stride != 0 && words == step_words_) return amx::load<kTile>(strip.first + at, strip.stride);
    const Rows<const float> a = rows_of_a(product_);
    for (int64_t row = strip.rows.begin; row < strip.rows.end; ++row) {
      store(copy_ + strip.places[row - strip.rows.begin] / kBlockColumns * kWords,
            Part(words).load(row_at(a, row) + at));
    }
    amx::load<kTile>(copy_, kWords);
  }

  template <int kTile>
  KILN_INLINE void load_b(const float* b, int64_t words) {
    if (words == step_words_) return amx::load<kTile>(b, product_.b_stride);
    for (int64_t row = 0; row < step_words_; ++row)
      store(copy_ + row * kWords, row < words ? load(b + row * product_.b_stride) : Vec{});
    amx::load<kTile>(copy_, kWords);
  }

  void run_block(const Strip& upper, const Strip& lower, Range columns) {
    constexpr int kTermCount = kParts * (kParts + 1) / 2;
    const bool is_tall = lower.rows.end > lower.rows.begin;
    const bool is_wide = columns.end - columns.begin > kWords;
    const int64_t depth = product_.depth;
    amx::clear<0>(), amx::clear<1>(), amx::clear<2>(), amx::clear<3>();
    for (int64_t segment = 0; segment < product_.segment_count; ++segment) {
      for (int64_t first = 0; first < depth; first += step_words_) {
        prefetcher_.advance();
        const int64_t words = smaller(step_words_, depth - first);
        KILN_UNROLL
        for (int i = 0; i < kTermCount; ++i) {
          const Term term = kTerms[kParts - 1][i];
          const bool has_new_a = i == 0 || term.a != kTerms[kParts - 1][i > 0 ? i - 1 : 0].a;
          const bool has_new_b = i == 0 || !has_new_a;
          const int64_t at = product_.segments[segment] + term.a * depth + first;
          const float* b = static_cast<const float*>(product_.b) +
                           ((term.b + segment) * depth + first) * product_.b_stride + columns.begin;
          if (has_new_a) load_a<kFirstA>(upper, at, words);
          if (has_new_b) load_b<kFirstB>(b, words);
          amx::multiply<kTakesBytes, 0, kFirstA, kFirstB>();
          if (is_wide && has_new_b) load_b<kFirstB + 1>(b + kWords, words);
          if (is_wide) amx::multiply<kTakesBytes, 1, kFirstA, kFirstB + 1>();
          if (is_tall && has_new_a) load_a<kFirstA + 1>(lower, at, words);
          if (is_tall) amx::multiply<kTakesBytes, 2, kFirstA + 1, kFirstB>();
          if (is_tall && is_wide) amx::multiply<kTakesBytes, 3, kFirstA + 1, kFirstB + 1>();
        }
      }
    }
    amx::store<0>(sums_[0], kBlockColumns);
    if (is_wide) amx::store<1>(sums_[0] + kWords, kBlockColumns);
    if (is_tall) amx::store<2>(sums_[1], kBlockColumns);
    if (is_tall && is_wide) amx::store<3>(sums_[1] + kWords, kBlockColumns);
    store_sums(product_, upper.rows, columns, {sums_[0], 0, upper.places}, kTakesBytes);
    if (is_tall) store_sums(product_, lower.rows, columns, {sums_[1], 0, lower.places}, kTakesBytes);
  }

  alignas(64) float sums_[2][kRows * kBlockColumns];
  alignas(64) float copy_[kRows * kWords] = {};
  const PanelProduct& product_;
  int64_t steps_;
  int64_t step_words_;
  Prefetcher prefetcher_;
};

template <bool kTakesBytes, int kParts>
void multiply(const PanelProduct& product) {
  TileProduct<kTakesBytes, kParts>(product).run();
}

// The tiles flush subnormal numbers, and an infinity's parts hold a NaN. Between these bounds no part of a product is
// lost that float32 would keep, and none overflows.
class Splitter {
 public:
  /// Takes the leading part off `x`, and returns it in the high half of each lane.
  KILN_INLINE static Unsigned peel(Vec& x) {
    const Unsigned part = (__builtin_bit_cast(Unsigned, x) + 0x8000) & 0xffff0000;
    x -= __builtin_bit_cast(Vec, part);
    return part;
  }

  KILN_INLINE Vec checked(Vec x) {
    const auto size = __builtin_bit_cast(Unsigned, magnitude(x));
    most_ = size > most_ ? size : most_;
    least_ = size - 1 < least_ ? size - 1 : least_;  // zero wraps around
    return x;
  }

  KILN_INLINE bool met_extremes() const {
    const Ints outside =
        most_ > __builtin_bit_cast(uint32_t, 0x1p50F) || least_ < __builtin_bit_cast(uint32_t, 0x1p-50F);
    return sum_of_lanes(__builtin_convertvector(outside, Vec)) != 0;
  }

 private:
  Unsigned least_ = ~Unsigned{};
  Unsigned most_{};
};

template <int kParts>
[[gnu::flatten]] bool split_input(const InputRows& request) {
  const InputRows block = request;
  const int64_t words = (block.columns + 1) / 2;
  Splitter splitter;
  for (int64_t row = 0; row < block.rows; ++row) {
    const float* from = row_at(block.from, row);
    float* to = row_of_words(block.to, row);
    for_each_vector(block.columns, [&](int64_t i, Part part) {
      Vec x = splitter.checked(part.load(from + i));
      KILN_UNROLL
      for (int64_t number = 0; number < kParts; ++number) {
        const Halves halves = narrowed<uint16_t>(Splitter::peel(x) >> 16);
        __builtin_memcpy(to + number * words + i / 2, &halves, (part.count() + 1) / 2 * kFloatBytes);
      }
    });
  }
  return splitter.met_extremes();
}

template <int kParts>
[[gnu::flatten]] bool split_weights(Rows<const float> from, int64_t rows, int64_t width, void* to) {
  const int64_t part_words = (rows + 1) / 2 * width;
  auto* words = static_cast<float*>(to);
  Splitter splitter;
  for (int64_t row = 0; row < rows; row += 2, words += width) {
    const float* first = from.first + row * from.stride;
    for (int64_t column = 0; column < width; column += kLanes) {
      Vec even = splitter.checked(load(first + column));
      Vec odd = row + 1 < rows ? splitter.checked(load(first + from.stride + column)) : Vec{};
      KILN_UNROLL
      for (int64_t number = 0; number < kParts; ++number)
        store(words + number * part_words + column,
              __builtin_bit_cast(Vec, Splitter::peel(even) >> 16 | Splitter::peel(odd)));
    }
  }
  return splitter.met_extremes();
}

// The rates are what loads from L2 allow, which is about half of the unit's own.
constexpr double kBFloat16Rate = 256;

MatrixKernel& describe_tiles(Microkernels& table, const char* name, Format input, Format weights,
                             void (*entry)(const PanelProduct&), double rate) {
  MatrixKernel& kernel = describe(table, name, input, weights, entry);
  kernel.tile_rows = 2 * kRows;
  kernel.row_alignment = kRows;
  kernel.step_words = kWords;
  kernel.rate = rate;
  return kernel;
}

// Its terms share their loads.
template <int kParts>
void add_split_kernel(Microkernels& table, const char* name) {
  MatrixKernel& kernel = describe_tiles(table, name, Format::Float32, Format::Float32, multiply<false, kParts>,
                                        2.5 * kBFloat16Rate / (kParts * (kParts + 1)));
  kernel.parts = kParts;
  kernel.step_words = 2 * kWords;
  kernel.pack_input = split_input<kParts>;
  kernel.pack_weights = split_weights<kParts>;
  kernel.widen_weights = table.float_kernel().widen_weights;
}

}  // namespace

void add_amx_kernels(Microkernels& table, Extensions extensions) {
  if (extensions.byte_matrices) {
    describe_tiles(table, "amx_int8_", Format::UInt8, Format::Int8, multiply<true, 1>, 2 * kBFloat16Rate).pack_input =
        quantize_to_bytes;
  }
  if (!extensions.bf16_matrices) return;
  use_bfloat16_packers(
      describe_tiles(table, "amx_bf16_", Format::BFloat16, Format::BFloat16, multiply<false, 1>, kBFloat16Rate));
  add_split_kernel<2>(table, "amx_bf16x3_");
  add_split_kernel<3>(table, "amx_bf16x6_");
}

}  // namespace kiln::kernels::KILN_ISA
#else
namespace kiln::kernels::KILN_ISA {
void add_amx_kernels(Microkernels& /*table*/, Extensions /*extensions*/) {}
}  // namespace kiln::kernels::KILN_ISA
#endif
