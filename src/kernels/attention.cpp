#include "kernels/attention.h"

#include <numeric>

#include "core/strides.h"

namespace kiln::kernels {
namespace {

template <class T>
Pixels<T> transposed(Pixels<T> matrix) {
  return {matrix.first, matrix.column_stride, matrix.row_stride};
}

}  // namespace

Attention::Attention(AttentionShape shape, const Machine& machine)
    : shape_(std::move(shape)),
      machine_(machine),
      heads_(element_count(shape_.batch)),
      weight_stride_(round_up(shape_.keys, kMaxLanes) | kMaxLanes),
      strip_rows_(4 * int64_t{machine.micro->tile_rows}),  // small enough that a strip's scores stay in L1
      keys_(scratch_.add(shape_.depth * weight_stride_, machine.threads())),
      values_(scratch_.add(weight_stride_ * round_up(shape_.value_depth, kMaxLanes), machine.threads())),
      weights_(scratch_.add(strip_rows_ * weight_stride_, machine.threads())) {}

template <class T>
Pixels<T> Attention::matrix_of(T* first, const MatrixStack& stack, int64_t head, int64_t row) const {
  return {first + offset_at(head, shape_.batch, stack.batch) + row * stack.row, stack.row, stack.column};
}

Attention::Packed Attention::pack(Pixels<const float> matrix, int64_t depth, int64_t columns, float* to) const {
  const Panels panels(columns, *machine_.micro);
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    machine_.micro->copy_block({matrix.first + panels.first(panel) * matrix.column_stride, matrix.row_stride,
                                matrix.column_stride, depth, panels.columns(panel), to + panels.first(panel) * depth,
                                panels.padded(panel), true});
  }
  return {to, depth, panels};
}

void Attention::multiply(Pixels<const float> a, int64_t rows, const Packed& b, int64_t depth, int64_t columns,
                         Rows<float> c) const {
  for (int64_t panel = 0; panel < b.panels.count() && b.panels.first(panel) < columns; ++panel) {
    machine_.micro->multiply_panel({.rows = rows,
                                    .columns = b.panels.columns(panel),
                                    .a = {a.first, a.row_stride},
                                    .a_step = a.column_stride,
                                    .segments = kOneSegment,
                                    .segment_count = 1,
                                    .depth = depth,
                                    .b = b.first + b.panels.first(panel) * b.depth,
                                    .b_stride = b.panels.padded(panel),
                                    .c = {c.first + b.panels.first(panel), c.stride}});
  }
}

int64_t Attention::weigh(const AttentionCall& call, int64_t head, Range queries, const Packed& keys,
                         float* weights) const {
  const auto seen_by = [&](int64_t query) { return shape_.causal ? std::min(query + 1, shape_.keys) : shape_.keys; };
  const int64_t seen = seen_by(queries.end - 1);
  multiply(matrix_of(call.query, shape_.query, head, queries.begin), queries.size(), keys, shape_.depth, seen,
           {weights, weight_stride_});
  const float* mask = call.mask != nullptr ? matrix_of(call.mask, shape_.mask, head).first : nullptr;
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    float* row = weights + (query - queries.begin) * weight_stride_;
    machine_.micro->softmax_row({row, row, seen_by(query), SoftmaxKind::Safe, shape_.scale,
                                 mask != nullptr ? mask + query * shape_.mask.row : nullptr});
    std::fill(row + seen_by(query), row + seen, 0.0F);
  }
  return seen;
}

void Attention::run(const AttentionCall& call) const {
  // Heads are cut only as far as it takes to deal them evenly, since each piece packs the keys and values again.
  const int64_t threads = machine_.threads();
  const int64_t pieces =
      heads_ >= 8 * threads ? 1 : std::min(threads / std::gcd(heads_, threads), divide_up(shape_.queries, strip_rows_));
  machine_.pool.run(heads_ * pieces, [&](int64_t task, int slot) {
    const int64_t head = task / pieces;
    const Range piece = share(shape_.queries, pieces, task % pieces);
    const Packed keys = pack(transposed(matrix_of(call.key, shape_.key, head)), shape_.depth, shape_.keys,
                             keys_.in(call.scratch, slot));
    const Packed values = pack(matrix_of(call.value, shape_.value, head), shape_.keys, shape_.value_depth,
                               values_.in(call.scratch, slot));
    float* weights = weights_.in(call.scratch, slot);
    for (int64_t first = piece.begin; first < piece.end; first += strip_rows_) {
      const Range strip{first, std::min(first + strip_rows_, piece.end)};
      const int64_t seen = weigh(call, head, strip, keys, weights);
      multiply({weights, weight_stride_, 1}, strip.size(), values, seen, shape_.value_depth,
               {matrix_of(call.result, shape_.result, head, first).first, shape_.result.row});
    }
  });
}

}  // namespace kiln::kernels
