#include "kernels/attention/attention_gradient.h"

namespace kiln::kernels {

AttentionGradient::AttentionGradient(const AttentionShape& shape, std::array<MatrixStack, 3> gradients,
                                     const CpuContext& cpu)
    : Attention(shape, shape.keys, cpu),
      gradients_(std::move(gradients)),
      // A block's probabilities and their gradients share L2; the more rows, the fewer passes over the results.
      block_rows_(std::max(l2_floats() / 8 / weight_stride_, strip_rows_)),
      key_rows_(scratch_.add(weight_stride_ * round_up(shape_.depth, kMaxLanes), cpu.threads())),
      value_columns_(scratch_.add(shape_.value_depth * weight_stride_, cpu.threads())),
      block_weights_(scratch_.add(block_rows_ * weight_stride_, cpu.threads())),
      block_gradients_(scratch_.add(block_rows_ * weight_stride_, cpu.threads())),
      block_operand_(
          scratch_.add(block_rows_ * round_up(std::max(shape_.depth, shape_.value_depth), kMaxLanes), cpu.threads())) {
  const int64_t most = std::max({block_rows_, shape_.keys, shape_.depth, shape_.value_depth});
  reserve_rounded(std::max(block_rows_, shape_.keys), most);
}

void AttentionGradient::run(const AttentionCall& call, const std::array<float*, 3>& gradients) const {
  cpu_.pool.run(heads_, [&](int64_t head, int thread) {
    const Work work{call, thread};
    const auto gradient = [&](size_t of, int64_t row) {
      return Rows<float>{gradients[of] + offset_of(gradients_[of], head, row), gradients_[of].row};
    };
    const Matrix key = matrix_of(call.key, shape_.key, head);
    const Packed key_columns = pack(key.transposed(), shape_.depth, shape_.keys, work.area(keys_));
    const Packed key_rows = pack(key, shape_.keys, shape_.depth, work.area(key_rows_));
    const Packed value_columns = pack(matrix_of(call.value, shape_.value, head).transposed(), shape_.value_depth,
                                      shape_.keys, work.area(value_columns_));
    float* weights = work.area(block_weights_);
    float* scores = work.area(block_gradients_);
    const int64_t blocks = std::max<int64_t>(divide_up(shape_.queries, block_rows_), 1);
    for (int64_t number = 0; number < blocks; ++number) {
      const Range block = share(shape_.queries, blocks, number);
      const int64_t rows = block.size();
      const Matrix incoming = matrix_of(call.result, shape_.result, head, block.begin);
      const int64_t seen = keys_of(work, head, block).end;
      weigh(work, head, block, key_columns, {0, seen}, false, weights);
      normalize(work, head, block, {weights, weight_stride_}, seen);
      multiply(work, incoming, rows, value_columns, shape_.value_depth, seen, {scores, weight_stride_});
      for (int64_t at = 0; at < rows * weight_stride_; at += weight_stride_) {
        cpu_.micro->softmax_gradient_row(weights + at, scores + at, seen, shape_.scale);
        for (float* row : {weights + at, scores + at}) std::fill(row + seen, row + shape_.keys, 0.0F);
      }
      multiply(work, Matrix::of(scores, weight_stride_, 1), rows, key_rows, seen, shape_.depth,
               gradient(0, block.begin));
      const Packed queries =
          pack(matrix_of(call.query, shape_.query, head, block.begin), rows, shape_.depth, work.area(block_operand_));
      multiply(work, Matrix::of(scores, 1, weight_stride_), shape_.keys, queries, rows, shape_.depth, gradient(1, 0),
               number > 0);
      const Packed results = pack(incoming, rows, shape_.value_depth, work.area(block_operand_));
      multiply(work, Matrix::of(weights, 1, weight_stride_), shape_.keys, results, rows, shape_.value_depth,
               gradient(2, 0), number > 0);
    }
  });
}

}  // namespace kiln::kernels
