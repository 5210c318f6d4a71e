#pragma once

#include "kernels/runtime/microkernels/operands.h"

// The vector code of matrix products: GEMM, dynamic quantisation and GEMV.
namespace kiln::kernels {

/// C = A B for one panel of B, which is at most a tile wide and readable in whole vectors.
/// A row of A is `segment_count` runs of `depth` elements, which is how a convolution's window reads an image.
/// The elements of A and B are 32-bit words, in the kernel's formats.
struct PanelProduct {
  int64_t rows;
  int64_t columns;
  Rows<const void> a;
  int64_t a_step;
  const int64_t* segments;
  int64_t segment_count;
  int64_t depth;
  const void* b;
  int64_t b_stride;
  Rows<float> c;
  bool accumulate = false;
  Epilogue epilogue;
  Prefetch next_b;
  Prefetch next_a;
  /// Whether C is scratch memory that is in cache already.
  bool c_is_near = false;
  /// The number in an integer A that stands for zero. Unless it is zero, B's columns' sums, readable in whole vectors.
  int32_t zero_point = 0;
  const int32_t* column_sums = nullptr;
  /// Whether a product of 16-bit integers leaves its sums in C as they are, modulo 2^32, in whole vectors.
  bool keeps_integers = false;
};

/// Rows of floats to rows of words. An integer is `round(x * factors[column]) + zero_point`, kept within 0 to 255, plus
/// `offset`. Each row but the last may write up to a vector past its end. It may work in place.
struct InputRows {
  Rows<const float> from;
  int64_t rows;
  int64_t columns;
  Rows<void> to;
  const float* factors = nullptr;
  int32_t zero_point = 0;
  int32_t offset = 0;
};

/// One panel of packed weights: rows of `width` words, each word holding one column at consecutive depths. With a group
/// size, there is a row of `width` scales for each group of depths, and perhaps one of zero points.
struct PackedPanel {
  const void* words;
  Format format;
  int64_t width;
  int64_t group_size = 0;
  Format scale_format = Format::Float32;
  const void* scales = nullptr;
  const void* zero_points = nullptr;
};

/// All that its users need to know of one way to multiply matrices.
struct MatrixKernel {
  /// Goes before "gemm" in a profile.
  const char* name;
  Format input;
  Format weights;
  /// The register tile, and so the widest panel. Panels are padded to a multiple of `column_alignment`.
  int tile_rows;
  int tile_columns;
  int column_alignment;
  /// The depths in one word.
  int depth_alignment;
  /// Multiply-adds in a cycle on one core.
  double rate;
  /// One instruction takes this many rows and words of depth, however few there are.
  int row_alignment = 1;
  int step_words = 1;
  /// Whether it is exact only if no two weights in half a word add up to more than `kMaxPairSum` in magnitude.
  bool needs_bounded_pairs = false;
  /// Above one, it multiplies float32 as sums of this many bfloat16 parts. Its packers then write the parts one after
  /// another: those of a row of A, and those of the whole of B.
  int parts = 1;
  /// Both say whether they met a number that their format cannot hold. The first is null if it reads floats where they
  /// lie, and the second unless it rounds float32 weights.
  bool (*pack_input)(const InputRows&);
  bool (*pack_weights)(Rows<const float> from, int64_t rows, int64_t width, void* words);
  /// Turns some rows of words of a panel in a narrower format into its own. Null if it takes no other.
  void (*widen_weights)(const PackedPanel&, Range word_rows, void* to);
  void (*multiply)(const PanelProduct&);
};
constexpr int kMaxMatrixKernels = 12;

/// 255 times this fits in 16 bits, where x86's older byte product saturates.
constexpr int64_t kMaxPairSum = 128;

/// A product whose A is rounded as it comes (dynamic quantisation), over the whole depth of a panel.
struct DynamicProduct {
  /// Its A is what `quantize` wrote, and its depth counts numbers: whole words of them, if it has several segments.
  PanelProduct product;
  /// For the scales alone, from the product's first column on.
  PackedPanel panel;
  /// Room for the kernel's `scratch_words`.
  int32_t* scratch;
};

/// Multiplies integer weights, as they are packed, by bytes that have a scale for each row and group of depths.
struct DynamicKernel {
  Format weights;
  int64_t group_size;
  double rate;
  bool needs_bounded_pairs;
  void (*quantize)(const InputRows&);
  void (*multiply)(const DynamicProduct&);

  /// A group is its scale, its compensation (what its sums start from), and its bytes.
  [[gnu::always_inline]] int64_t row_words(int64_t depth) const {
    return (depth + group_size - 1) / group_size * (2 + group_size / 4);
  }
  /// For each column of a panel and segment of this depth: each group's compensation, or its weights as bytes.
  [[gnu::always_inline]] int64_t scratch_words(int64_t depth) const {
    return (depth + group_size - 1) / group_size * (info(weights).bits < 8 ? group_size / 4 : 1);
  }
};
constexpr int kMaxDynamicKernels = 3;

/// `y = x B` for a packed panel. `x` is readable, and zero, from `depth` up to a whole word.
struct PanelGemv {
  PackedPanel panel;
  const float* x;
  int64_t depth;
  float* y;
};

/// `y = sum of factors[i] * row indices[i]`, over `columns` columns. The stride counts numbers of the
/// format, which has whole bytes.
struct RowCombination {
  Rows<const void> matrix;
  const int32_t* indices;
  const float* factors;
  int64_t count;
  int64_t columns;
  float* y;
  Format format = Format::Float32;
};

/// A tile of a product of 64-bit numbers. A's element is at `rows[i] + depths[k]`; a row of the panel, and of the sums,
/// has a number for each lane of a float32 vector.
struct WideTile {
  const void* a;
  const int64_t* rows;
  const int64_t* depths;
  int64_t depth;
  const void* panel;
  void* sums;
};
constexpr int kWideTileRows = 6;

}  // namespace kiln::kernels
