#include "kernels/attention/attention.h"

#include "core/strides.h"
#include "kernels/gemm/matrix_choice.h"

namespace kiln::kernels {
namespace {

// A strip's scores stay in L1.
constexpr int64_t kStripScores = 5000;
// Rounding grows with the length of a sum, so one over many keys is taken in blocks.
constexpr int64_t kBlockDepth = 768;

// Some rows of a matrix, if they are contiguous.
Prefetch source_of(Pixels<const float> matrix, Range rows, int64_t columns) {
  if (matrix.column_stride != 1) return {};
  return {matrix.first + rows.begin * matrix.row_stride, columns * kFloatBytes, rows.size(),
          matrix.row_stride * kFloatBytes};
}

template <class T>
Pixels<T> transposed(Pixels<T> matrix) {
  return {matrix.first, matrix.column_stride, matrix.row_stride};
}

}  // namespace

Attention::Attention(AttentionShape shape, const CpuContext& cpu)
    : shape_(std::move(shape)),
      cpu_(cpu),
      kernel_(choose_matrix_kernel({shape_.queries, shape_.keys, shape_.depth}, *cpu.micro)),
      heads_(element_count(shape_.batch)),
      weight_stride_(round_up(shape_.keys, kMaxLanes) | kMaxLanes),
      strip_rows_(std::clamp<int64_t>(kStripScores / weight_stride_ / kernel_.tile_rows, 4, 16) * kernel_.tile_rows),
      keys_(scratch_.add(shape_.depth * weight_stride_, cpu.threads())),
      values_(scratch_.add(weight_stride_ * round_up(shape_.value_depth, kMaxLanes), cpu.threads())),
      weights_(scratch_.add(strip_rows_ * weight_stride_, cpu.threads())),
      factors_(scratch_.add(shape_.queries, cpu.threads())) {}

template <class T>
Pixels<T> Attention::matrix_of(T* first, const MatrixStack& stack, int64_t head, int64_t row) const {
  return {first + offset_at(head, shape_.batch, stack.batch) + row * stack.row, stack.row, stack.column};
}

Attention::Packed Attention::pack(Pixels<const float> matrix, int64_t depth, int64_t columns, float* to) const {
  const Panels panels(columns, kernel_);
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    cpu_.micro->copy_block({matrix.first + panels.first(panel) * matrix.column_stride, matrix.row_stride,
                            matrix.column_stride, depth, panels.columns(panel), to + panels.first(panel) * depth,
                            panels.padded(panel), true});
  }
  return {to, depth, panels};
}

void Attention::multiply(Pixels<const float> a, int64_t rows, const Packed& b, int64_t depth, int64_t columns,
                         Rows<float> c, bool accumulate, Prefetch ahead) const {
  for (int64_t panel = 0; rows > 0 && panel < b.panels.count() && b.panels.first(panel) < columns; ++panel) {
    const Range pieces = share(ahead.count, b.panels.count(), panel);
    PanelProduct product{.rows = rows,
                         .columns = b.panels.columns(panel),
                         .a_step = a.column_stride,
                         .segments = kOneSegment,
                         .segment_count = 1,
                         .b_stride = b.panels.padded(panel),
                         .c = {c.first + b.panels.first(panel), c.stride},
                         .next_b = {static_cast<const char*>(ahead.first) + pieces.begin * ahead.stride, ahead.bytes,
                                    pieces.size(), ahead.stride},
                         .c_is_near = c.stride == weight_stride_};
    for (int64_t first = 0; first == 0 || first < depth; first += kBlockDepth) {
      product.a = {a.first + first * a.column_stride, a.row_stride};
      product.b = b.first + b.panels.first(panel) * b.depth + first * product.b_stride;
      product.depth = std::min(kBlockDepth, depth - first);
      product.accumulate = accumulate || first > 0;
      kernel_.multiply(product);
      product.next_b = {};
    }
  }
}

int64_t Attention::weigh(const AttentionCall& call, int64_t head, Range queries, const Packed& keys, float* weights,
                         float* factors, Prefetch ahead) const {
  const int64_t first_seen = shape_.causal ? queries.begin + 1 : shape_.keys;
  const int64_t seen = shape_.causal ? std::min(queries.end, shape_.keys) : shape_.keys;
  multiply(matrix_of(call.query, shape_.query, head, queries.begin), queries.size(), keys, shape_.depth, seen,
           {weights, weight_stride_}, false, ahead);
  const float* mask = call.mask != nullptr ? matrix_of(call.mask, shape_.mask, head, queries.begin).first : nullptr;
  cpu_.micro->exponentiate_scores({{weights, weight_stride_},
                                   {mask, shape_.mask.row},
                                   queries.size(),
                                   first_seen,
                                   shape_.keys,
                                   shape_.scale,
                                   factors,
                                   shape_.safe});
  return seen;
}

// Meanwhile it asks for its own next queries, and for the next head's keys and values.
void Attention::run_head(const AttentionCall& call, int64_t head, Range strips, bool has_next, int thread) const {
  const Packed keys = pack(transposed(matrix_of(call.key, shape_.key, head)), shape_.depth, shape_.keys,
                           keys_.in(call.scratch, thread));
  const Packed values = pack(matrix_of(call.value, shape_.value, head), shape_.keys, shape_.value_depth,
                             values_.in(call.scratch, thread));
  const int64_t next = has_next ? head + 1 : head;
  const Pixels<const float> next_keys = matrix_of(call.key, shape_.key, next);
  const Pixels<const float> next_values = matrix_of(call.value, shape_.value, next);
  const Pixels<float> result = matrix_of(call.result, shape_.result, head);
  float* weights = weights_.in(call.scratch, thread);
  float* factors = factors_.in(call.scratch, thread);
  for (int64_t number = strips.begin; number < strips.end; ++number) {
    const Range strip{number * strip_rows_, std::min((number + 1) * strip_rows_, shape_.queries)};
    const Range ahead = has_next ? share(shape_.keys, strips.size(), number - strips.begin) : Range();
    const int64_t seen = weigh(call, head, strip, keys, weights, factors, source_of(next_keys, ahead, shape_.depth));
    const bool is_last = number + 1 == strips.end;
    const Pixels<const float> queries =
        matrix_of(call.query, shape_.query, is_last ? next : head, is_last ? 0 : strip.end);
    for (int64_t row = 0; queries.column_stride == 1 && row < std::min(strip_rows_, shape_.queries); ++row) {
      for (int64_t at = 0; at < shape_.depth; at += kMaxLanes)
        __builtin_prefetch(queries.first + row * queries.row_stride + at, 0, 2);
    }
    const Rows<float> results{result.first + strip.begin * result.row_stride, result.row_stride};
    multiply({weights, weight_stride_, 1}, strip.size(), values, seen, shape_.value_depth, results, false,
             source_of(next_values, ahead, shape_.value_depth));
    cpu_.micro->scale_rows(results, strip.size(), shape_.value_depth, factors);
  }
}

void Attention::run(const AttentionCall& call) const {
  // Tasks are few, since a head that two share has its keys and values packed twice.
  const int64_t threads = cpu_.threads();
  const int64_t strips = divide_up(shape_.queries, strip_rows_);
  const int64_t tasks = std::min(heads_ * strips, heads_ >= 16 * threads ? 4 * threads : threads);
  cpu_.pool.run(tasks, [&](int64_t task, int thread) {
    const Range own = share(heads_ * strips, tasks, task);
    for (int64_t head = own.begin / strips; head * strips < own.end; ++head) {
      const int64_t first = head * strips;
      run_head(call, head, {std::max(own.begin, first) - first, std::min(own.end - first, strips)},
               first + strips < own.end, thread);
    }
  });
}

AttentionGradient::AttentionGradient(AttentionShape shape, std::array<MatrixStack, 3> gradients, const CpuContext& cpu)
    : Attention(std::move(shape), cpu),
      gradients_(std::move(gradients)),
      // A block's probabilities and their gradients share L2; the more rows, the fewer passes over the results.
      block_rows_(std::max(l2_floats() / 8 / weight_stride_, strip_rows_)),
      key_rows_(scratch_.add(weight_stride_ * round_up(shape_.depth, kMaxLanes), cpu.threads())),
      value_columns_(scratch_.add(shape_.value_depth * weight_stride_, cpu.threads())),
      block_weights_(scratch_.add(block_rows_ * weight_stride_, cpu.threads())),
      block_gradients_(scratch_.add(block_rows_ * weight_stride_, cpu.threads())),
      block_operand_(
          scratch_.add(block_rows_ * round_up(std::max(shape_.depth, shape_.value_depth), kMaxLanes), cpu.threads())) {}

void AttentionGradient::run(const AttentionCall& call, const std::array<float*, 3>& gradients) const {
  cpu_.pool.run(heads_, [&](int64_t head, int thread) {
    const auto area = [&](const Area<>& which) { return which.in(call.scratch, thread); };
    const auto gradient = [&](size_t of, int64_t row) {
      return Rows<float>{matrix_of(gradients[of], gradients_[of], head, row).first, gradients_[of].row};
    };
    const Pixels<const float> key = matrix_of(call.key, shape_.key, head);
    const Packed key_columns = pack(transposed(key), shape_.depth, shape_.keys, area(keys_));
    const Packed key_rows = pack(key, shape_.keys, shape_.depth, area(key_rows_));
    const Packed value_columns = pack(transposed(matrix_of(call.value, shape_.value, head)), shape_.value_depth,
                                      shape_.keys, area(value_columns_));
    float* weights = area(block_weights_);
    float* scores = area(block_gradients_);
    const int64_t blocks = std::max<int64_t>(divide_up(shape_.queries, block_rows_), 1);
    for (int64_t number = 0; number < blocks; ++number) {
      const Range block = share(shape_.queries, blocks, number);
      const int64_t rows = block.size();
      const Pixels<const float> incoming = matrix_of<const float>(call.result, shape_.result, head, block.begin);
      const int64_t seen = weigh(call, head, block, key_columns, weights, area(factors_));
      cpu_.micro->scale_rows({weights, weight_stride_}, rows, seen, area(factors_));
      multiply(incoming, rows, value_columns, shape_.value_depth, seen, {scores, weight_stride_});
      for (int64_t at = 0; at < rows * weight_stride_; at += weight_stride_) {
        cpu_.micro->softmax_gradient_row(weights + at, scores + at, seen, shape_.scale);
        for (float* row : {weights + at, scores + at}) std::fill(row + seen, row + shape_.keys, 0.0F);
      }
      multiply({scores, weight_stride_, 1}, rows, key_rows, seen, shape_.depth, gradient(0, block.begin));
      const Packed queries =
          pack(matrix_of(call.query, shape_.query, head, block.begin), rows, shape_.depth, area(block_operand_));
      multiply({scores, 1, weight_stride_}, shape_.keys, queries, rows, shape_.depth, gradient(1, 0), number > 0);
      const Packed results = pack(incoming, rows, shape_.value_depth, area(block_operand_));
      multiply({weights, 1, weight_stride_}, shape_.keys, results, rows, shape_.value_depth, gradient(2, 0),
               number > 0);
    }
  });
}

}  // namespace kiln::kernels
