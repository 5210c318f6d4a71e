#pragma once

#include <cstdint>

#include "core/cell.h"
#include "core/integers.h"
#include "core/number_format.h"
#include "core/window.h"

// The border between the drivers, which block and thread the work, and the vector code in simd/, which is compiled
// once for each instruction set. Only plain data crosses it. Strides count floats or words, and nothing is read past
// its end.
namespace kiln::kernels {

constexpr int kMaxLanes = 16;
constexpr int64_t kFloatBytes = sizeof(float);

enum class Activation : uint8_t { None, Clamp, Sigmoid, Silu, Gelu, GeluTanh, HardSwish };

/// What happens to a sum on its way out: `activation(sum * scale * scales + bias + addend)`.
struct Epilogue {
  const float* bias = nullptr;    // one for each column
  const float* addend = nullptr;  // laid out like the result, and may be the same memory
  Activation activation = Activation::None;
  float min = 0;
  float max = 0;
  float scale = 1;
  const float* scales = nullptr;  // one for each column
};

/// Rows that start at `first + offsets[row]` or, with no table, at `first + row * stride`.
template <class T>
struct Rows {
  T* first;
  int64_t stride;
  const int64_t* offsets = nullptr;

  // NOLINTNEXTLINE(google-explicit-constructor): floats are words
  [[gnu::always_inline]] operator Rows<const void>() const
    requires(!__is_same(T, const void))
  {
    return {first, stride, offsets};
  }
};

/// Memory that the next call will read: `count` pieces of `bytes`, `stride` bytes apart.
struct Prefetch {
  const void* first = nullptr;
  int64_t bytes = 0;
  int64_t count = 1;
  int64_t stride = 0;
};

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

  /// A group is its scale, what its sums start from, and its bytes.
  [[gnu::always_inline]] int64_t row_words(int64_t depth) const {
    return (depth + group_size - 1) / group_size * (2 + group_size / 4);
  }
  /// For each column of a panel and segment of this depth: where each group's sums start, or its weights as bytes.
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

/// `to[row * to_stride + column] = from[row * row_stride + column * column_stride]`
struct BlockCopy {
  const float* from;
  int64_t row_stride;
  int64_t column_stride;
  int64_t rows;
  int64_t columns;
  float* to;
  int64_t to_stride;
  /// Whether to fill each row up to whole vectors with zeros.
  bool pad = false;
};

/// The same for rows of contiguous numbers in a format of whole bytes, whose stride counts numbers.
struct BlockWidening {
  Format format;
  Rows<const void> from;
  int64_t rows;
  int64_t columns;
  Rows<float> to;
  bool pad = false;
};

/// A grid of pixels whose channels are contiguous.
template <class T>
struct Pixels {
  T* first;
  int64_t row_stride;
  int64_t column_stride;
};

/// The least and the greatest of some pixels' largest magnitudes over their channels. A NaN counts as above infinity.
struct Magnitudes {
  float least;
  float greatest;
};

/// One square of pixels through a Winograd transform. The image side holds only `rows` by `columns` of the square,
/// and its `first` is the first pixel that it holds.
struct TileTransform {
  Pixels<const float> from;
  Pixels<float> to;
  Range rows;
  Range columns;
  int64_t channels;
  Epilogue epilogue;
};

/// F(outputs x outputs, taps x taps), which needs `points` = outputs + taps - 1 products along each axis.
struct WinogradKernels {
  using Transform = void (*)(const TileTransform&);
  int outputs;
  int taps;
  int points;
  Transform input;
  Transform weights;
  Transform output;
  /// For the weights' gradient: the transposes of `output` and of `weights`.
  Transform output_gradient;
  Transform weight_gradient;
};
constexpr int kWinogradVariants = 4;
/// The integer variant is exact for results below this in magnitude.
constexpr int64_t kMaxIntegerWinogradSum = int64_t{1} << 25;

/// The width of a window over narrow groups, and its greatest height.
constexpr int kGroupTaps = 3;

/// One result row of a depthwise convolution. `x` and `weights` start at the first row of taps that is in the image.
struct DepthwiseRow {
  Pixels<const float> x;
  Pixels<const float> weights;
  int64_t tap_rows;
  int64_t tap_columns;
  int64_t width;
  int64_t stride;
  int64_t dilation;
  int64_t pad;
  float* y;
  int64_t y_stride;
  int64_t y_width;
  int64_t channels;
  Epilogue epilogue;
  /// Where `x` is a ring of lines, those from `wrap_line` on lie `wrap` floats earlier.
  int64_t wrap_line = 0;
  int64_t wrap = 0;
  /// Above one, each channel reads this many: a power of two that divides the lanes. The row is then one vector of
  /// channels, with dense taps for each `turn` below `group`, by which channel `c` of `x` adds to channel `c ^ turn`.
  int64_t group = 1;
  int64_t turn_stride = 0;
};

/// One result row of pooling over dense channels-last data. `lines` are the offsets of the image rows it reads.
struct PoolRow {
  const float* x;
  const int64_t* lines;
  int64_t line_count;
  const PoolSpan* spans;
  int64_t span_count;
  int64_t channels;
  /// The lines' factor of an average's divisor.
  float divisor;
  float* y;
};

/// The way back through a PoolRow, whose `y` is then the incoming gradient. It adds to `count` channels of `dx`,
/// which is laid out like `x`.
struct PoolGradientRow {
  PoolRow row;
  int64_t count;
  float* dx;
};

/// Truth values are 0 and 1. Clamp and MulAdd take three operands in the order of their names.
// clang-format off
enum class Arithmetic : uint8_t {
  Add, Sub, Mul, Div, MulAdd, Maximum, Minimum, Clamp, Equal, NotEqual, Less, LessEqual, Where,
  Neg, Abs, Sqrt, Rsqrt, Exp, Erf, Tanh, Sigmoid,
  Silu, Gelu, GeluTanh, HardSwish, SiluGrad, GeluGrad, ToBFloat16, ToFloat16,
  SignBit, Floor, Round, Trunc, Expm1, Log, Log1p, Log2, Log10, Sin, Cos, Tan, Asin, Acos, Atan,
  Sinh, Cosh, Asinh, Acosh, Atanh, Pow, Rem, Atan2,
};
// clang-format on
constexpr int kArithmeticCount = static_cast<int>(Arithmetic::Atan2) + 1;

[[gnu::always_inline]] constexpr int operand_count(Arithmetic operation) {
  using enum Arithmetic;
  if (operation == MulAdd || operation == Clamp || operation == Where) return 3;
  return operation < Where || operation >= Pow ? 2 : 1;
}

[[gnu::always_inline]] constexpr bool has_float64_form(Arithmetic operation) {
  return operation < Arithmetic::Silu || operation > Arithmetic::ToFloat16;
}

/// A formula runs on this many vectors at a time, which stay in registers from step to step as "the held value".
/// One in float64 has half as many numbers in them, and its counts and offsets are still of 32-bit words.
constexpr int kHeldVectors = 8;

/// Where a step finds an operand: at the same place throughout, moving with the elements, or at their place in a
/// period.
enum class Motion : uint8_t { Fixed, Linear, Periodic };

struct FormulaOperand {
  float* first;
  Motion motion;
};

/// Store writes the held value to its operand and Sum adds it there; Load replaces it.
enum class Transfer : uint8_t { Load, Store, Sum, SumFloat64, End };

/// An operation over whole vectors in memory. The result may be one of the operands.
using Map = void (*)(const void* a, const void* b, const void* c, void* y, int64_t vectors);

/// A step's code, for whole groups of vectors and for a single one. It ends by jumping to the next step's.
struct StepCode {
  void (*entries[2])();
  /// What they call, unless they compute the operation themselves.
  Map map;
};

/// Its operands are those of its operation that are not the held value, in order.
struct FormulaStep {
  StepCode code;
  FormulaOperand operands[2];
};

/// Periodic operands are readable and writable for a group past `period`, which is no less than a group.
struct FormulaRun {
  const FormulaStep* steps;
  int64_t count;
  int64_t period;
  /// Arrays that are read from first to last, and are worth asking for ahead.
  float* const* streams;
  int64_t stream_count;
};

/// NaN wins a maximum and a minimum, and the first of equals leads. Integers wrap.
enum class ReductionOp : uint8_t { Sum, Prod, Max, Min, ArgMax, ArgMin };
constexpr int kReductionOpCount = 6;

/// A matrix whose rows, or columns, are each folded into the total that is there already.
struct ReductionTile {
  const void* x;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  void* totals;
  /// Integers of the numbers' width, which say where each extreme is. The tile starts at `first_position`.
  void* positions = nullptr;
  int64_t first_position = 0;
};

enum class PoolOp : uint8_t { Max, MaxIndex, Average, MaxGradient, AverageGradient };
constexpr int kPoolOpCount = 5;

/// Neighbouring windows of one size, each `stride` after the last.
struct PoolRun {
  PoolSpan span;
  int64_t windows;
  int64_t stride;
};

/// One result row of pooling over one channel, which has under 2^31 elements. `lines` are the offsets of the image
/// rows it reads. A gradient reads `y` and adds to `dx`, which is laid out like `x`.
struct PlanarPoolRow {
  const void* x;
  const int64_t* lines;
  int64_t line_count;
  const PoolRun* runs;
  int64_t run_count;
  /// The lines' factor of an average's divisor.
  int64_t divisor;
  void* y;
  void* dx;
};

/// What exists for each of float32, float64 and int64. Its strides count those numbers.
struct NumberKernels {
  /// Float32 has no sums or products, which are taken in float64.
  void (*reduce_rows[kReductionOpCount])(const ReductionTile&);
  void (*reduce_columns[kReductionOpCount])(const ReductionTile&);
  /// Integers have only the first two.
  void (*pool_planar_row[kPoolOpCount])(const PlanarPoolRow&);
};

enum class SoftmaxKind : uint8_t { Plain, Safe, Log };

/// The softmax of `x * scale + mask`. Safe gives zeros where the whole row is -inf.
struct SoftmaxRow {
  const float* x;
  float* y;
  int64_t length;
  SoftmaxKind kind;
  float scale = 1;
  const float* mask = nullptr;
};

/// The softmax of each of `columns` columns, whose numbers are `stride` apart. The result may be the same memory.
struct SoftmaxColumns {
  const float* x;
  float* y;
  int64_t length;
  int64_t columns;
  int64_t stride;
  SoftmaxKind kind;
  /// Room for `length + 3` rows, each padded to whole vectors.
  float* scratch;
};

/// Of the scores that a query has seen so far: the greatest, and the sum of their exponentials over its exponential.
struct SoftmaxState {
  float top;
  float sum;
};

/// Turns a tile of attention's scores into `exp(x * scale + mask - the row's maximum so far)` in place. Rows are padded
/// to whole vectors. Each row sees one more score than the last, from `length` up to `most`.
struct ScoreRows {
  Rows<float> scores;
  Rows<const float> mask;  // may be null
  int64_t rows;
  int64_t length;
  int64_t most;
  float scale;
  SoftmaxState* states;
  /// For each row, what its earlier tiles' results must be multiplied by.
  float* factors;
};

/// A positive scale keeps the order of scores with no mask, so their maximum is taken before it.
[[gnu::always_inline]] constexpr bool scales_after_maximum(float scale, bool masked) { return !masked && scale > 0; }

/// One step of a recurrent layer for one entry of the batch. Gates lie `width` apart, and a state's parts
/// `part_stride`.
struct CellRow {
  Cell cell;
  int64_t width;
  const float* from_input;
  const float* from_hidden;
  int64_t part_stride;
  const float* before;
  float* after;
};

/// The way back. `incoming` is laid out like a state. `carried` has its parts side by side: it holds what later steps
/// gave the new state, and gets what the old one has but for the hidden state's product.
struct CellGradientRow {
  CellRow row;
  const float* incoming;
  float* carried;
  float* gates;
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

struct LayerNormRows {
  const float* x;
  const float* weight;
  const float* bias;
  float* y;
  int64_t rows;
  int64_t length;
  float epsilon;
};

struct LayerNormGradientRow {
  const float* x;
  const float* weight;
  const float* dy;
  float* dx;
  int64_t length;
  float epsilon;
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

/// What a CPU has beyond its instruction set.
struct Extensions {
  bool byte_products = false;
  bool bf16_products = false;
  /// AMX, or Arm's i8mm.
  bool byte_matrices = false;
  /// AMX, or Arm's BFMMLA.
  bool bf16_matrices = false;
};

// Each of these has a header of its own.
struct LookupKernels;
struct SamplingKernels;
struct FourierKernels;
struct LinalgKernels;

struct Microkernels {
  const char* name;
  int lanes;

  const LookupKernels* lookups;
  const SamplingKernels* sampling;
  const FourierKernels* fourier;
  const LinalgKernels* linalg;

  /// The first is in float32.
  MatrixKernel matrix_kernels[kMaxMatrixKernels];
  int matrix_kernel_count;
  [[gnu::always_inline]] const MatrixKernel& float_kernel() const { return matrix_kernels[0]; }

  DynamicKernel dynamic_kernels[kMaxDynamicKernels];
  int dynamic_kernel_count;

  void (*multiply_doubles)(const WideTile&);
  void (*multiply_integers)(const WideTile&);
  void (*advance_cell)(const CellRow&);
  void (*cell_gradient)(const CellGradientRow&);

  void (*multiply_row)(const PanelGemv&);
  void (*copy_block)(const BlockCopy&);
  void (*widen_block)(const BlockWidening&);
  /// To a float format of 16 bits.
  void (*narrow_row)(Format, const float* from, int64_t count, void* to);
  /// As an integer kernel's `pack_input`, less the zero point, and in floats. So it keeps a NaN, and returns false.
  bool (*round_rows)(const InputRows&);
  /// As a byte kernel's `pack_input` for up to four columns, each of which is a plane: `from` has a row for each
  /// column.
  bool (*quantize_planes)(const InputRows&);
  void (*combine_rows)(const RowCombination&);
  /// `y[row] = x . matrix row`, for a float format.
  void (*dot_rows)(Format, Rows<const void> matrix, int64_t rows, const float* x, int64_t depth, float* y);
  void (*finish_row)(float* y, int64_t columns, const Epilogue&);
  /// The same for sums that are `x * factor`.
  void (*finish_scaled_row)(const float* x, float factor, float* y, int64_t columns, const Epilogue&);
  void (*scale_rows)(Rows<float>, int64_t rows, int64_t columns, const float* factors);
  /// Adds the sum of the rows to `totals`.
  void (*add_up_rows)(Rows<const float>, int64_t rows, int64_t columns, float* totals);

  Magnitudes (*measure_pixels)(Pixels<const float>, int64_t rows, int64_t columns, int64_t channels);
  WinogradKernels winograd[kWinogradVariants];
  /// F(4x4, 3x3) from words of 16-bit pairs, within 255 and 128 in magnitude, through 32-bit sums. It has no gradients.
  WinogradKernels integer_winograd;
  void (*depthwise_row)(const DepthwiseRow&);
  void (*max_pool_row)(const PoolRow&);
  void (*average_pool_row)(const PoolRow&);
  /// Adds to `sums` what one row gives its weights' gradient. The row's `y` is the incoming gradient.
  void (*depthwise_gradient_row)(const DepthwiseRow&, Pixels<float> sums);
  void (*max_pool_gradient_row)(const PoolGradientRow&);
  void (*average_pool_gradient_row)(const PoolGradientRow&);

  /// By operation, and by which of its operands is the held value.
  StepCode arithmetic[kArithmeticCount][3];
  StepCode float64_arithmetic[kArithmeticCount][3];
  StepCode transfers[5];
  void (*run_formula)(const FormulaRun&);
  /// These add the sums of a dense block's rows, or of its columns, to `totals`.
  void (*add_row_sums)(const float* block, int64_t rows, int64_t columns, double* totals, int64_t totals_step);
  void (*add_column_sums)(const float* block, int64_t rows, int64_t columns, double* totals);

  NumberKernels float32;
  NumberKernels float64;
  NumberKernels int64;

  void (*softmax_row)(const SoftmaxRow&);
  void (*softmax_columns)(const SoftmaxColumns&);
  void (*exponentiate_scores)(const ScoreRows&);
  /// From the first to the last of the entries that are not at or below `floor`.
  Range (*range_above)(const float* row, int64_t count, float floor);
  void (*layer_norm_rows)(const LayerNormRows&);
  /// It takes no bias.
  void (*rms_norm_rows)(const LayerNormRows&);
  /// Turns the gradient of a softmax's result `y` into that of its input, times `scale`.
  void (*softmax_gradient_row)(const float* y, float* gradient, int64_t length, float scale);
  void (*layer_norm_gradient_row)(const LayerNormGradientRow&);
};

}  // namespace kiln::kernels
