// Arm's matrix instructions (i8mm and BFMMLA), which multiply two rows by two columns over two words of depth. Zipping
// two rows of a panel gives their operand, so the packing is the other kernels' too.
#include "kernels/simd/table.h"
#include "kernels/simd/tiles.h"

namespace kiln::kernels::KILN_ISA {

#if defined(KILN_NEON)
namespace {

// Twenty-four sums, which leaves registers for the operands that feed them.
constexpr int kRowPairs = 3;

template <bool kTakesBytes>
KILN_INLINE Vec add_block(Vec sums, Vec rows, Vec columns) {
  if constexpr (kTakesBytes) {
    asm(".arch armv8.2-a+i8mm\n smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
  } else {
    asm(".arch armv8.2-a+bf16\n bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(rows), "w"(columns));
  }
  return sums;
}

// The last row stands in for those past it.
template <bool kTakesBytes, int kPairs, int kVectors>
[[gnu::flatten]] void multiply_tile(const PanelProduct& product, int64_t first_row, Prefetcher& prefetcher) {
  const Rows<const float> rows = rows_of_a(product);
  const float* a[2 * kPairs];
  KILN_UNROLL
  for (int row = 0; row < 2 * kPairs; ++row) a[row] = row_at(rows, smaller(first_row + row, product.rows - 1));
  Vec sums[kPairs][2 * kVectors] = {};
  const auto* b = static_cast<const float*>(product.b);
  const int64_t b_stride = product.b_stride;
  const auto take = [&](int64_t at, bool is_whole) __attribute__((always_inline)) {
    const auto words_of = [&](const float* row) {
      return is_whole ? vld1_f32(row + at) : vld1_lane_f32(row + at, vdup_n_f32(0), 0);
    };
    Vec pairs[kPairs];
    KILN_UNROLL
    for (int i = 0; i < kPairs; ++i) pairs[i] = vcombine_f32(words_of(a[2 * i]), words_of(a[2 * i + 1]));
    KILN_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      const Vec upper = load(b + v * kLanes);
      const Vec lower = is_whole ? load(b + b_stride + v * kLanes) : Vec{};
      KILN_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        sums[i][2 * v] = add_block<kTakesBytes>(sums[i][2 * v], pairs[i], zip_low(upper, lower));
        sums[i][2 * v + 1] = add_block<kTakesBytes>(sums[i][2 * v + 1], pairs[i], zip_high(upper, lower));
      }
    }
    b += (is_whole ? 2 : 1) * b_stride;
  };
  for (int64_t segment = 0; segment < product.segment_count; ++segment) {
    int64_t at = product.segments[segment];
    for (const int64_t end = at + product.depth; at < end;) {
      prefetcher.advance();
      const int64_t stop = smaller(at + prefetcher.chunk(), end);
      for (; at + 2 <= stop; at += 2) take(at, true);
      if (at < stop) take(at++, false);
    }
  }
  Vec totals[2 * kPairs][kVectors];
  KILN_UNROLL
  for (int i = 0; i < kPairs; ++i) {
    KILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      totals[2 * i][v] = __builtin_shufflevector(sums[i][2 * v], sums[i][2 * v + 1], 0, 1, 4, 5);
      totals[2 * i + 1][v] = __builtin_shufflevector(sums[i][2 * v], sums[i][2 * v + 1], 2, 3, 6, 7);
    }
  }
  store_sums(product, {first_row, smaller(first_row + 2 * kPairs, product.rows)}, {0, product.columns},
             {reinterpret_cast<const float*>(totals), int64_t{kVectors} * kLanes}, kTakesBytes);
}

template <bool kTakesBytes, int kVectors = kPanelVectors>
void multiply(const PanelProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.columns <= int64_t{kVectors - 1} * kLanes) return multiply<kTakesBytes, kVectors - 1>(product);
  }
  constexpr int64_t kHeight = 2 * int64_t{kRowPairs};
  Prefetcher prefetcher(product.next_b, product.next_a, (product.rows + kHeight - 1) / kHeight * product.segment_count,
                        product.depth, kLeastChunk);
  int64_t row = 0;
  for (; row + kHeight - 1 <= product.rows; row += kHeight)
    multiply_tile<kTakesBytes, kRowPairs, kVectors>(product, row, prefetcher);
  for (; row < product.rows; row += 2) multiply_tile<kTakesBytes, 1, kVectors>(product, row, prefetcher);
}

// An instruction does the work of two dot products, and every three need a zip.
MatrixKernel& describe_blocks(Microkernels& table, const char* name, Format format,
                              void (*entry)(const PanelProduct&)) {
  MatrixKernel& kernel = describe(table, name, format, format, entry);
  kernel.rate *= 1.5;
  kernel.row_alignment = kernel.step_words = 2;
  return kernel;
}

}  // namespace

void add_mmla_kernels(Microkernels& table, Extensions extensions) {
  if (extensions.byte_matrices)
    describe_blocks(table, "mmla_int8_", Format::Int8, multiply<true>).pack_input = quantize_to_bytes;
  if (!extensions.bf16_matrices) return;
  use_bfloat16_packers(describe_blocks(table, "mmla_bf16_", Format::BFloat16, multiply<false>));
}
#else
void add_mmla_kernels(Microkernels& /*table*/, Extensions /*extensions*/) {}
#endif

}  // namespace kiln::kernels::KILN_ISA
