#include "kernels/attention/cached_attention.h"

#include <cmath>
#include <numeric>

#include "core/strides.h"

namespace kiln::kernels {
namespace {

// Up to this many, packing the keys and values would cost more than it saves.
constexpr int64_t kFewQueries = 4;

Sizes distinct_rows(const AttentionShape& shape) {
  LoopNest nest{shape.batch, {shape.mask.batch}};
  nest.sizes.push_back(shape.queries);
  nest.strides[0].push_back(shape.mask.row);
  for (size_t axis = 0; axis < nest.sizes.size(); ++axis) {
    if (nest.strides[0][axis] == 0) nest.sizes[axis] = std::min<int64_t>(nest.sizes[axis], 1);
  }
  Sizes offsets(element_count(nest.sizes));
  list_offsets(nest.sizes, nest.strides[0], 0, std::ssize(offsets), offsets.data());
  return offsets;
}

// One past the last entry above `floor`, looking no further back than `known`.
int64_t end_of_visible(const float* row, int64_t known, int64_t end, float floor) {
  while (end > known && row[end - 1] <= floor) --end;
  return end;
}

}  // namespace

CachedAttention::CachedAttention(const AttentionShape& shape, const CpuContext& cpu)
    : shape_(shape),
      cpu_(cpu),
      whole_(shape, cpu),
      streams_(shape.queries <= kFewQueries && shape.query.column == 1 && shape.key.column == 1 &&
               shape.value.column == 1 && shape.keys > 0 && shape.keys <= INT32_MAX),
      mask_rows_(distinct_rows(shape)),
      positions_(scratch_.add<int32_t>(shape.keys)),
      weights_(scratch_.add(round_up(shape.keys, kMaxLanes), cpu.threads())) {}

// Models also mask with the lowest float. That hides a key only from a query that has a far higher entry.
int64_t CachedAttention::visible_keys(const float* mask) const {
  constexpr float kHidden = -3e38F;
  constexpr float kShown = -1e30F;
  int64_t keys = std::min<int64_t>(shape_.keys, 1);
  for (size_t i = mask_rows_.size(); i-- > 0;) {
    const float* row = mask + mask_rows_[i];
    const bool shows_one = std::any_of(row, row + shape_.keys, [](float entry) { return entry > kShown; });
    keys = end_of_visible(row, keys, shape_.keys, shows_one ? kHidden : -INFINITY);
  }
  return keys;
}

void CachedAttention::stream(const AttentionCall& call, int64_t keys) const {
  int32_t* positions = positions_.in(call.scratch);
  std::iota(positions, positions + keys, 0);
  const int64_t rows = element_count(shape_.batch) * shape_.queries;
  const double cycles = static_cast<double>(rows * keys * (shape_.depth + shape_.value_depth)) / 4;
  cpu_.split(rows, cycles, [&](Range range, int thread) {
    const Microkernels& micro = *cpu_.micro;
    float* weights = weights_.in(call.scratch, thread);
    for (int64_t row = range.begin; row < range.end; ++row) {
      const auto head = [&](const MatrixStack& stack) {
        return offset_at(row / shape_.queries, shape_.batch, stack.batch);
      };
      const auto query = [&](const MatrixStack& stack) { return head(stack) + row % shape_.queries * stack.row; };
      micro.dot_rows({call.key + head(shape_.key), shape_.key.row}, keys, call.query + query(shape_.query),
                     shape_.depth, weights);
      micro.softmax_row({weights, weights, keys, SoftmaxKind::Safe, shape_.scale, call.mask + query(shape_.mask)});
      micro.combine_rows({{call.value + head(shape_.value), shape_.value.row},
                          positions,
                          weights,
                          keys,
                          shape_.value_depth,
                          call.result + query(shape_.result)});
    }
  });
}

void CachedAttention::run(const AttentionCall& call) const {
  const int64_t keys = visible_keys(call.mask);
  if (streams_) return stream(call, keys);
  AttentionShape shape = shape_;
  shape.keys = keys;
  const Attention shortened(shape, cpu_);
  (shortened.scratch_bytes() <= whole_.scratch_bytes() ? shortened : whole_).run(call);
}

}  // namespace kiln::kernels
