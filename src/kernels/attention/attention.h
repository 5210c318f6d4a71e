#pragma once

#include <array>

#include "kernels/gemm/layer.h"

namespace kiln::kernels {

/// Where the matrices of one operand lie: a stride for each batch axis, then the row and column strides.
struct MatrixStack {
  Sizes batch;
  int64_t row = 0;
  int64_t column = 0;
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
  /// The columns of the mask and of the result are contiguous.
  MatrixStack query, key, value, mask, result;
  /// Whether a query whose scores are all -inf gets zeros, and not NaN.
  bool safe = true;
};

struct AttentionCall {
  const float* query;
  const float* key;
  const float* value;
  const float* mask;  // may be null
  float* result;
  std::byte* scratch;
};

/// Reads its operands where they lie, and keeps only a strip of the scores at a time.
class Attention {
 public:
  Attention(AttentionShape shape, const CpuContext& cpu);

  int64_t scratch_bytes() const { return scratch_.bytes(); }
  void run(const AttentionCall& call) const;

 protected:
  /// A matrix packed as the right-hand side of a product.
  struct Packed {
    float* first;
    int64_t depth;
    Panels panels;
  };

  template <class T>
  Pixels<T> matrix_of(T* first, const MatrixStack& stack, int64_t head, int64_t row = 0) const;
  Packed pack(Pixels<const float> matrix, int64_t depth, int64_t columns, float* to) const;
  void multiply(Pixels<const float> a, int64_t rows, const Packed& b, int64_t depth, int64_t columns, Rows<float> c,
                bool accumulate = false, Prefetch ahead = {}) const;
  /// Fills `weights` with the probabilities of some queries, each row still to be scaled by its one of `factors`.
  /// Returns how many keys any of them sees.
  int64_t weigh(const AttentionCall& call, int64_t head, Range queries, const Packed& keys, float* weights,
                float* factors, Prefetch ahead = {}) const;
  void run_head(const AttentionCall& call, int64_t head, Range strips, bool has_next, int thread) const;

  AttentionShape shape_;
  CpuContext cpu_;
  const MatrixKernel& kernel_;
  ScratchPlan scratch_;
  int64_t heads_;
  int64_t weight_stride_;
  int64_t strip_rows_;
  Area<> keys_, values_, weights_, factors_;
};

/// The gradients of the query, key and value, whose columns are contiguous. It works the probabilities out again
/// rather than having them kept. The shape's `result` describes the incoming gradient.
class AttentionGradient : public Attention {
 public:
  AttentionGradient(AttentionShape shape, std::array<MatrixStack, 3> gradients, const CpuContext& cpu);
  void run(const AttentionCall& call, const std::array<float*, 3>& gradients) const;

 private:
  std::array<MatrixStack, 3> gradients_;
  int64_t block_rows_;
  Area<> key_rows_, value_columns_, block_weights_, block_gradients_, block_operand_;
};

}  // namespace kiln::kernels
