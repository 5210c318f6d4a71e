#pragma once

#include "kernels/runtime/microkernels/convolution.h"
#include "kernels/runtime/microkernels/formula.h"
#include "kernels/runtime/microkernels/fourier.h"
#include "kernels/runtime/microkernels/linalg.h"
#include "kernels/runtime/microkernels/lookup.h"
#include "kernels/runtime/microkernels/matrix.h"
#include "kernels/runtime/microkernels/normalization.h"
#include "kernels/runtime/microkernels/pooling.h"
#include "kernels/runtime/microkernels/recurrence.h"
#include "kernels/runtime/microkernels/reduction.h"
#include "kernels/runtime/microkernels/sampling.h"

// The border between the drivers, which block and thread the work, and the vector code in simd/, which is compiled
// once for each instruction set. Only plain data crosses it. Strides count floats or words, and nothing is read past
// its end. The headers in microkernels/ have each family's arguments.
namespace kiln::kernels {

/// What exists for each of float32, float64 and int64. Its strides count those numbers.
struct NumberKernels {
  /// Float32 has no sums or products, which are taken in float64.
  void (*reduce_rows[kReductionOpCount])(const ReductionTile&);
  void (*reduce_columns[kReductionOpCount])(const ReductionTile&);
  /// Integers have only the first two.
  void (*pool_planar_row[kPoolOpCount])(const PlanarPoolRow&);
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
  void (*normalize_group)(const ChannelGroup&);
};

}  // namespace kiln::kernels
