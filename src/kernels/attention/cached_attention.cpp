#include "kernels/attention/cached_attention.h"

#include <cmath>
#include <numeric>

#include "core/strides.h"

namespace kiln::kernels {
namespace {

// Up to this many, packing the keys and values would cost more than it saves.
constexpr int64_t kFewQueries = 4;

}  // namespace

bool CachedAttention::streams(const AttentionShape& shape) {
  return shape.queries <= kFewQueries && !shape.causal && shape.query.column == 1 && shape.key.column == 1 &&
         shape.value.column == 1 && shape.keys > 0 && shape.keys <= INT32_MAX;
}

CachedAttention::CachedAttention(const AttentionShape& shape, const CpuContext& cpu)
    : shape_(shape), cpu_(cpu), whole_(shape, cpu), streams_(streams(shape)) {
  Sizes sizes = shape.batch;
  Sizes strides = shape.mask.batch;
  strides.resize(sizes.size());
  sizes.push_back(shape.queries);
  strides.push_back(shape.mask.row);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (strides[axis] == 0) sizes[axis] = std::min<int64_t>(sizes[axis], 1);
  }
  mask_rows_.resize(element_count(sizes));
  list_offsets(sizes, strides, 0, std::ssize(mask_rows_), mask_rows_.data());
  Sizes steps = row_major_strides(sizes);
  for (size_t axis = 0; axis < sizes.size(); ++axis) steps[axis] *= sizes[axis] > 1 ? 1 : 0;
  distinct_ = {{steps.begin(), steps.end() - 1}, steps.back()};

  ranges_ = scratch_.add<Range>(std::ssize(mask_rows_));
  positions_ = scratch_.add<int32_t>(streams_ ? shape.keys : 0);
  weights_ = scratch_.add(streams_ ? round_up(shape.keys, kMaxLanes) : 0, cpu.threads());
  whole_scratch_ = scratch_.add<std::byte>(streams_ ? 0 : whole_.scratch_bytes());
}

// Models also mask with the lowest float. That hides a key only from a query that has a far higher entry.
Range CachedAttention::visible_keys(const float* mask) const {
  const float hidden = info(shape_.key.format).exponent_bits < 8 ? -65000.0F : -3e38F;
  Range keys = cpu_.micro->range_above(mask, shape_.keys, hidden);
  if (cpu_.micro->range_above(mask + keys.begin, keys.size(), hidden / 4).size() == 0)
    keys = cpu_.micro->range_above(mask, shape_.keys, -INFINITY);
  return keys.size() > 0 ? keys : Range{0, std::min<int64_t>(shape_.keys, 1)};
}

void CachedAttention::stream(const AttentionCall& call, const Range* ranges, int64_t longest) const {
  int32_t* positions = positions_.in(call.scratch);
  std::iota(positions, positions + longest, 0);
  const int64_t rows = element_count(shape_.batch) * shape_.queries;
  const double cycles = static_cast<double>(rows * longest * (shape_.depth + shape_.value_depth)) / 4;
  cpu_.split(rows, cycles, [&](Range range, int thread) {
    const Microkernels& micro = *cpu_.micro;
    float* weights = weights_.in(call.scratch, thread);
    for (int64_t row = range.begin; row < range.end; ++row) {
      const auto head = [&](const MatrixStack& stack) {
        return offset_at(row / shape_.queries, shape_.batch, stack.batch);
      };
      const auto query = [&](const MatrixStack& stack) { return head(stack) + row % shape_.queries * stack.row; };
      const Range keys = ranges[query(distinct_)];
      const auto visible = [&](const void* first, const MatrixStack& stack) {
        return Rows<const void>{after_numbers(stack.format, first, head(stack) + keys.begin * stack.row), stack.row};
      };
      micro.dot_rows(shape_.key.format, visible(call.key, shape_.key), keys.size(), call.query + query(shape_.query),
                     shape_.depth, weights);
      const float* mask = call.mask != nullptr ? call.mask + query(shape_.mask) + keys.begin : nullptr;
      micro.softmax_row(
          {weights, weights, keys.size(), shape_.safe ? SoftmaxKind::Safe : SoftmaxKind::Plain, shape_.scale, mask});
      micro.combine_rows({visible(call.value, shape_.value), positions, weights, keys.size(), shape_.value_depth,
                          call.result + query(shape_.result), shape_.value.format});
    }
  });
}

void CachedAttention::run(const AttentionCall& call) const {
  Range* ranges = ranges_.in(call.scratch);
  cpu_.split(std::ssize(mask_rows_), static_cast<double>(std::ssize(mask_rows_) * shape_.keys) / 8,
             [&](Range rows, int) {
               for (int64_t i = rows.begin; i < rows.end; ++i)
                 ranges[i] = call.mask != nullptr ? visible_keys(call.mask + mask_rows_[i]) : Range{0, shape_.keys};
             });
  AttentionShape shape = shape_;
  shape.keys = 0;
  for (size_t i = 0; i < mask_rows_.size(); ++i) shape.keys = std::max(shape.keys, ranges[i].end);
  if (streams_) return stream(call, ranges, shape.keys);
  // Its strips are sized for the keys that there are.
  const Attention shortened(shape, cpu_);
  AttentionCall inner = call;
  inner.scratch = whole_scratch_.in(call.scratch);
  const VisibleKeys visible{ranges, distinct_};
  (shortened.scratch_bytes() <= whole_.scratch_bytes() ? shortened : whole_).run(inner, &visible);
}

}  // namespace kiln::kernels
