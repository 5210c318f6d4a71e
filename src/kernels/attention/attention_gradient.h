#pragma once

#include <array>
#include "kernels/attention/attention.h"

namespace kiln::kernels {

/// The gradients of the query, key and value, whose columns are contiguous. It works the probabilities out again
/// rather than having them kept. The shape's `result` describes the incoming gradient.
class AttentionGradient : public Attention {
 public:
  AttentionGradient(const AttentionShape& shape, std::array<MatrixStack, 3> gradients, const CpuContext& cpu);
  void run(const AttentionCall& call, const std::array<float*, 3>& gradients) const;

 private:
  std::array<MatrixStack, 3> gradients_;
  int64_t block_rows_;
  Area<> key_rows_, value_columns_, block_weights_, block_gradients_, block_operand_;
};

}  // namespace kiln::kernels
