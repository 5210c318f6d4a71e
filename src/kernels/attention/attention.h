#pragma once

#include "kernels/gemm/layer.h"

namespace kiln::kernels {

/// Where the matrices of one operand lie: a stride for each batch axis, then the row and column strides.
struct MatrixStack {
  Sizes batch;
  int64_t row = 0;
  int64_t column = 0;
  /// Keys and values may be narrow floats, but not for the gradient.
  Format format = Format::Float32;
};

struct AttentionShape {
  /// Every axis before the matrices, heads included.
  Sizes batch;
  int64_t queries;
  int64_t keys;
  int64_t depth;
  int64_t value_depth;
  float scale;
  bool causal;
  /// The result's columns are contiguous. So are the mask's, unless it is the same for every key.
  MatrixStack query, key, value, mask, result;
  /// Whether a query whose scores are all -inf gets zeros, and not NaN.
  bool safe = true;
  /// The narrowest float that the products may round their operands to.
  Format products = Format::Float32;
};

struct AttentionCall {
  const float* query;
  const void* key;
  const void* value;
  const float* mask;  // may be null
  float* result;
  std::byte* scratch;
  /// If not null, gets the logarithm of each query's softmax divisor, densely.
  float* log_sums = nullptr;
};

/// The keys that each query may see. A mask hides the others, so they need not be read.
struct VisibleKeys {
  const Range* ranges;
  /// Over them; it has no columns.
  const MatrixStack& stack;
};

/// Reads its operands where they lie. A tile of keys and values stays in L2 while all the queries pass, a strip at a
/// time, each with a running maximum and sum (online softmax).
class Attention {
 public:
  Attention(const AttentionShape& shape, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  std::string name() const { return std::string(kernel_.name) + "attention"; }
  void run(const AttentionCall& call, const VisibleKeys* visible = nullptr) const;

 protected:
  Attention(AttentionShape shape, int64_t tile_keys, const CpuContext& cpu);

  /// A matrix of numbers in some format.
  struct Matrix {
    const std::byte* first;
    int64_t row_stride;
    int64_t column_stride;
    Format format = Format::Float32;

    static Matrix of(const float* first, int64_t row_stride, int64_t column_stride) {
      return {reinterpret_cast<const std::byte*>(first), row_stride, column_stride};
    }
    const float* floats() const { return reinterpret_cast<const float*>(first); }
    Matrix transposed() const { return {first, column_stride, row_stride, format}; }
    /// Some of its rows, if they are contiguous.
    Prefetch source_of(Range rows, int64_t columns) const;
  };

  /// One thread's view of a call.
  struct Work {
    const AttentionCall& call;
    int thread;
    const VisibleKeys* visible = nullptr;

    float* area(const Area<>& which) const { return which.in(call.scratch, thread); }
  };

  /// A matrix packed as the right-hand side of a product.
  struct Packed {
    float* first;
    int64_t depth;
    Panels panels;
  };

  int64_t offset_of(const MatrixStack& stack, int64_t head, int64_t row = 0) const;
  Matrix matrix_of(const void* first, const MatrixStack& stack, int64_t head, int64_t row = 0) const;
  Range keys_of(const Work& work, int64_t head, Range queries) const;
  Packed pack(const Matrix& matrix, int64_t depth, int64_t columns, float* to) const;
  void multiply(const Work& work, Matrix a, int64_t rows, const Packed& b, int64_t depth, int64_t columns,
                Rows<float> c, bool accumulate = false, Prefetch ahead = {}) const;
  /// Fills `weights` with the exponentials of some queries' scores over the `seen` keys, where `keys` starts. Unless it
  /// goes on from an earlier tile, their states start afresh.
  void weigh(const Work& work, int64_t head, Range queries, const Packed& keys, Range seen, bool goes_on,
             float* weights, Prefetch ahead = {}) const;
  /// Divides rows by their queries' sums.
  void normalize(const Work& work, int64_t head, Range queries, Rows<float> rows, int64_t columns) const;
  /// `next` is where the keys and values to ask for meanwhile are, if their range is not empty.
  void run_tile(const Work& work, int64_t head, Range strips, Range tile, int64_t next_head, Range next) const;
  void run_head(const Work& work, int64_t head, Range strips, bool has_next) const;
  /// Makes room for a left-hand side of this size, if the kernel rounds it.
  void reserve_rounded(int64_t rows, int64_t depth);

  AttentionShape shape_;
  CpuContext cpu_;
  const MatrixKernel& kernel_;
  ScratchPlan scratch_;
  int64_t heads_;
  int64_t tile_keys_;
  int64_t weight_stride_;
  int64_t strip_rows_;
  Area<> keys_, values_, weights_, factors_, mask_rows_, rounded_;
  Area<SoftmaxState> states_;
};

}  // namespace kiln::kernels
