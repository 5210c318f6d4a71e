#include "kernels/attention/attention.h"

#include <cmath>

#include "core/strides.h"
#include "kernels/gemm/matrix_choice.h"

namespace kiln::kernels {
namespace {

// A strip's scores stay in L1.
constexpr int64_t kStripScores = 5000;
// Rounding grows with the length of a sum, so one over many keys is taken in blocks.
constexpr int64_t kAttentionBlockDepth = 768;

// Keys and values take a quarter of L2, or up to half if they are then all in one tile.
int64_t tile_keys_for(const AttentionShape& shape) {
  constexpr int64_t kLeastKeys = 128;
  const int64_t fitting = std::max(l2_floats() / 4 / (shape.depth + shape.value_depth + 1), kLeastKeys);
  return shape.keys <= 2 * fitting ? shape.keys : round_up(fitting, 2 * int64_t{kMaxLanes});
}

}  // namespace

Prefetch Attention::Matrix::source_of(Range rows, int64_t columns) const {
  if (column_stride != 1) return {};
  return {after_numbers(format, first, rows.begin * row_stride), info(format).bytes(columns), rows.size(),
          row_stride * info(format).bytes(1)};
}

Attention::Attention(const AttentionShape& shape, const CpuContext& cpu)
    : Attention(shape, tile_keys_for(shape), cpu) {}

Attention::Attention(AttentionShape shape, int64_t tile_keys, const CpuContext& cpu)
    : shape_(std::move(shape)),
      cpu_(cpu),
      kernel_(choose_matrix_kernel({shape_.queries, shape_.keys, shape_.depth, {}, shape_.products}, *cpu.micro)),
      heads_(element_count(shape_.batch)),
      tile_keys_(tile_keys),
      weight_stride_(odd_stride(tile_keys)),
      strip_rows_(
          round_up(std::clamp<int64_t>(kStripScores / weight_stride_ / kernel_.tile_rows * kernel_.tile_rows, 24, 96),
                   kernel_.tile_rows)),
      keys_(scratch_.add(shape_.depth * weight_stride_, cpu.threads())),
      values_(scratch_.add(weight_stride_ * round_up(shape_.value_depth, kMaxLanes), cpu.threads())),
      weights_(scratch_.add(strip_rows_ * weight_stride_, cpu.threads())),
      factors_(scratch_.add(shape_.queries, cpu.threads())),
      states_(scratch_.add<SoftmaxState>(shape_.queries, cpu.threads())) {
  if (shape_.mask.column == 0) mask_rows_ = scratch_.add(weight_stride_, cpu.threads());
  reserve_rounded(strip_rows_, std::max(tile_keys, shape_.depth));
}

void Attention::reserve_rounded(int64_t rows, int64_t depth) {
  if (kernel_.pack_input != nullptr)
    rounded_ = scratch_.add(rows * odd_stride(std::min(depth, kAttentionBlockDepth)), cpu_.threads());
}

int64_t Attention::offset_of(const MatrixStack& stack, int64_t head, int64_t row) const {
  return offset_at(head, shape_.batch, stack.batch) + row * stack.row;
}

Attention::Matrix Attention::matrix_of(const void* first, const MatrixStack& stack, int64_t head, int64_t row) const {
  return {after_numbers(stack.format, first, offset_of(stack, head, row)), stack.row, stack.column, stack.format};
}

Range Attention::keys_of(const Work& work, int64_t head, Range queries) const {
  if (work.visible == nullptr) return {0, shape_.causal ? std::min(queries.end, shape_.keys) : shape_.keys};
  Range keys{shape_.keys, 0};
  const Range* own = work.visible->ranges + offset_of(work.visible->stack, head);
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    const Range& range = own[query * work.visible->stack.row];
    keys = {std::min(keys.begin, range.begin), std::max(keys.end, range.end)};
  }
  return keys;
}

Attention::Packed Attention::pack(const Matrix& matrix, int64_t depth, int64_t columns, float* to) const {
  const Panels panels(columns, kernel_);
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    float* words = to + panels.first(panel) * depth;
    const int64_t width = panels.padded(panel);
    copy_as_floats(
        *cpu_.micro, matrix.format,
        after_numbers(matrix.format, matrix.first, panels.first(panel) * matrix.column_stride),
        {nullptr, matrix.row_stride, matrix.column_stride, depth, panels.columns(panel), words, width, true});
    if (kernel_.pack_weights != nullptr) kernel_.pack_weights({words, width}, depth, width, words);
  }
  return {to, depth, panels};
}

void Attention::multiply(const Work& work, Matrix a, int64_t rows, const Packed& b, int64_t depth, int64_t columns,
                         Rows<float> c, bool accumulate, Prefetch ahead) const {
  for (int64_t first = 0; rows > 0 && (first == 0 || first < depth); first += kAttentionBlockDepth) {
    const int64_t length = std::min(kAttentionBlockDepth, depth - first);
    Rows<const float> block{a.floats() + first * a.column_stride, a.row_stride};
    PanelProduct product{.rows = rows,
                         .a = block,
                         .a_step = a.column_stride,
                         .segments = kOneSegment,
                         .segment_count = 1,
                         .depth = divide_up(length, kernel_.depth_alignment),
                         .accumulate = accumulate || first > 0,
                         .c_is_near = c.stride == weight_stride_};
    if (kernel_.pack_input != nullptr) {
      const Rows<float> rounded{work.area(rounded_), odd_stride(length)};
      if (a.column_stride != 1) {
        cpu_.micro->copy_block(
            {block.first, a.row_stride, a.column_stride, rows, length, rounded.first, rounded.stride});
        block = {rounded.first, rounded.stride};
      }
      kernel_.pack_input({block, rows, length, {rounded.first, rounded.stride}});
      product.a = rounded;
      product.a_step = 1;
    }
    for (int64_t panel = 0; panel < b.panels.count() && b.panels.first(panel) < columns; ++panel) {
      const Range pieces = first == 0 ? share(ahead.count, b.panels.count(), panel) : Range();
      product.columns = b.panels.columns(panel);
      product.b_stride = b.panels.padded(panel);
      product.b = b.first + b.panels.first(panel) * b.depth + first / kernel_.depth_alignment * product.b_stride;
      product.c = {c.first + b.panels.first(panel), c.stride};
      product.next_b = pieces_of(ahead, pieces);
      kernel_.multiply(product);
    }
  }
}

void Attention::weigh(const Work& work, int64_t head, Range queries, const Packed& keys, Range seen, bool goes_on,
                      float* weights, Prefetch ahead) const {
  const AttentionCall& call = work.call;
  multiply(work, matrix_of(call.query, shape_.query, head, queries.begin), queries.size(), keys, shape_.depth,
           seen.size(), {weights, weight_stride_}, false, ahead);
  ScoreRows block{{weights, weight_stride_},
                  {nullptr, shape_.mask.row},
                  queries.size(),
                  shape_.causal ? queries.begin + 1 - seen.begin : seen.size(),
                  seen.size(),
                  shape_.scale,
                  states_.in(call.scratch, work.thread) + queries.begin,
                  work.area(factors_)};
  if (!goes_on) std::fill_n(block.states, block.rows, SoftmaxState{-INFINITY, 0});
  if (call.mask == nullptr) return cpu_.micro->exponentiate_scores(block);
  const float* mask = call.mask + offset_of(shape_.mask, head, queries.begin);
  block.mask.first = shape_.mask.column != 0 ? mask + seen.begin : work.area(mask_rows_);
  if (shape_.mask.column != 0) return cpu_.micro->exponentiate_scores(block);
  // Each query's one number is written out as a row.
  block.rows = 1;
  for (int64_t row = 0; row < queries.size(); ++row, ++block.length, ++block.states, ++block.factors) {
    std::fill_n(work.area(mask_rows_), seen.size(), mask[row * shape_.mask.row]);
    block.scores.first = weights + row * weight_stride_;
    cpu_.micro->exponentiate_scores(block);
    std::fill(block.scores.first + std::clamp<int64_t>(block.length, 0, seen.size()), block.scores.first + seen.size(),
              0.0F);
  }
}

void Attention::normalize(const Work& work, int64_t head, Range queries, Rows<float> rows, int64_t columns) const {
  const float scale = scales_after_maximum(shape_.scale, work.call.mask != nullptr) ? shape_.scale : 1;
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    const auto [top, sum] = states_.in(work.call.scratch, work.thread)[query];
    work.area(factors_)[query - queries.begin] = sum == 0 && shape_.safe ? 0 : 1 / sum;
    if (work.call.log_sums != nullptr)
      work.call.log_sums[head * shape_.queries + query] = sum == 0 ? 0 : top * scale + std::log(sum);
  }
  cpu_.micro->scale_rows(rows, queries.size(), columns, work.area(factors_));
}

// Meanwhile it asks for its own next queries.
void Attention::run_tile(const Work& work, int64_t head, Range strips, Range tile, int64_t next_head,
                         Range next) const {
  const AttentionCall& call = work.call;
  const Packed keys =
      pack(matrix_of(call.key, shape_.key, head, tile.begin).transposed(), shape_.depth, tile.size(), work.area(keys_));
  const Packed values =
      pack(matrix_of(call.value, shape_.value, head, tile.begin), tile.size(), shape_.value_depth, work.area(values_));
  const Matrix next_keys = matrix_of(call.key, shape_.key, next_head, next.begin);
  const Matrix next_values = matrix_of(call.value, shape_.value, next_head, next.begin);
  float* weights = work.area(weights_);
  for (int64_t number = strips.begin; number < strips.end; ++number) {
    const Range strip{number * strip_rows_, std::min((number + 1) * strip_rows_, shape_.queries)};
    const Range wanted = keys_of(work, head, strip);
    if (tile.size() > 0 && (wanted.end <= tile.begin || wanted.begin >= tile.end)) continue;
    const Range seen{tile.begin, std::min(tile.end, wanted.end)};
    const bool goes_on = wanted.begin < tile.begin;
    const Range ahead = share(next.size(), strips.size(), number - strips.begin);
    weigh(work, head, strip, keys, seen, goes_on, weights, next_keys.source_of(ahead, shape_.depth));
    const bool is_last = number + 1 == strips.end;
    const Matrix queries = matrix_of(call.query, shape_.query, is_last ? next_head : head, is_last ? 0 : strip.end);
    for (int64_t row = 0; queries.column_stride == 1 && row < std::min(strip_rows_, shape_.queries); ++row) {
      for (int64_t at = 0; at < shape_.depth; at += kMaxLanes)
        __builtin_prefetch(queries.floats() + row * queries.row_stride + at, 0, 2);
    }
    const Rows<float> results{call.result + offset_of(shape_.result, head, strip.begin), shape_.result.row};
    if (goes_on) cpu_.micro->scale_rows(results, strip.size(), shape_.value_depth, work.area(factors_));
    multiply(work, Matrix::of(weights, weight_stride_, 1), strip.size(), values, seen.size(), shape_.value_depth,
             results, goes_on, next_values.source_of(ahead, shape_.value_depth));
    if (wanted.end <= tile.end) normalize(work, head, strip, results, shape_.value_depth);
  }
}

void Attention::run_head(const Work& work, int64_t head, Range strips, bool has_next) const {
  const Range used =
      keys_of(work, head, {strips.begin * strip_rows_, std::min(strips.end * strip_rows_, shape_.queries)});
  const auto tile_from = [&](int64_t first) { return Range{first, std::min(first + tile_keys_, used.end)}; };
  Range tile = tile_from(used.begin);
  for (; tile.end < used.end; tile = tile_from(tile.end)) run_tile(work, head, strips, tile, head, tile_from(tile.end));
  run_tile(work, head, strips, tile, has_next ? head + 1 : head, has_next ? tile_from(used.begin) : Range());
}

void Attention::run(const AttentionCall& call, const VisibleKeys* visible) const {
  // Tasks are few, since a head that two share has its keys and values packed twice.
  const int64_t threads = cpu_.threads();
  const int64_t strips = divide_up(shape_.queries, strip_rows_);
  const int64_t tasks = std::min(heads_ * strips, heads_ >= 16 * threads ? 4 * threads : threads);
  cpu_.pool.run(tasks, [&](int64_t task, int thread) {
    const Range own = share(heads_ * strips, tasks, task);
    for (int64_t head = own.begin / strips; head * strips < own.end; ++head) {
      const int64_t first = head * strips;
      run_head({call, thread, visible}, head, {std::max(own.begin, first) - first, std::min(own.end - first, strips)},
               first + strips < own.end);
    }
  });
}

}  // namespace kiln::kernels
