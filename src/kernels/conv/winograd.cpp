// A Winograd convolution is one matrix product for each point: transformed tiles times transformed weights.

#include "core/format.h"
#include "kernels/conv/direct_tiles.h"
#include "kernels/conv/winograd_weights.h"

namespace kiln::kernels {
namespace {

constexpr int64_t kGroupColumns = 64;

class Winograd : public Layer {
 public:
  Winograd(const ConvShape& shape, const ConvAlgorithm& algorithm, const LayerOptions& options, const CpuContext& cpu)
      : Layer(cpu),
        shape_(shape),
        variant_(*algorithm.winograd),
        tiles_(shape, variant_),
        kernel_(*algorithm.kernel),
        direct_(is_exact() ? std::nullopt : std::optional(DirectTiles::forward(tiles_, options, cpu))),
        panels_(shape.outputs, kernel_),
        weights_(tiles_, variant_, kernel_, options, cpu),
        keeps_weights_(algorithm.keeps_transform),
        late_weights_(!keeps_weights_ && tiles_.count() <= kMaxTilesForLateWeights),
        tile_stride_(round_up(shape.inputs, kMaxLanes)) {
    choose_blocks();
    const int64_t block_tiles = divide_up(tiles_.count(), blocks_);
    streams_inputs_ = block_tiles * tiles_.points() * tile_stride_ > l2_floats() / 3;
    choose_groups();
    input_stride_ = odd_stride((shares_inputs_ ? tiles_.count() : block_tiles) * tile_stride_);
    sum_stride_ = odd_stride(block_tiles * sum_width());
    unsafe_ = scratch_.add<bool>(tiles_.count());
    // The direct pass comes last, and takes over the memory of all that follows here.
    direct_scratch_ = scratch_.add<std::byte>(0);
    const int64_t least_bytes = scratch_.bytes() + (direct_ ? direct_->scratch_bytes() : 0);
    inputs_ = scratch_.add(tiles_.points() * input_stride_, shares_inputs_ ? 1 : cpu.threads());
    sums_ = scratch_.add(tiles_.points() * sum_stride_, cpu.threads());
    if (late_weights_) packing_ = scratch_.add(tiles_.points() * slice_stride(), cpu.threads());
    if (!late_weights_ && !keeps_weights_) packing_ = scratch_.add(transformed_floats());
    scratch_.add<std::byte>(std::max<int64_t>(least_bytes - scratch_.bytes(), 0));
  }

  std::string name() const override {
    return message("{}winograd_f{}_{}x{}", kernel_.name, variant_.outputs, variant_.taps, variant_.taps);
  }
  const Packer* packer() const override { return direct_ ? &direct_->packer() : &weights_.packing(); }

  int64_t derived_bytes() const override { return keeps_weights_ ? transformed_floats() * kFloatBytes : 0; }
  std::string derived_name() const override { return name(); }
  void derive(const std::byte* packed, std::byte* derived) const override {
    transform_all_weights({packed}, reinterpret_cast<float*>(derived));
  }

  Prefetch first_weights(const Weights& packed, int thread) const override {
    const int64_t group = shares_inputs_ ? cpu_.own_tasks(groups_ * blocks_, thread).begin / blocks_ : 0;
    if (group >= groups_) return {};
    if (!keeps_weights_) return weights_.source_of(packed, panels_of(group).begin, 0);
    return point_weights(reinterpret_cast<const float*>(packed.derived), panels_of(group).begin, 0);
  }

  void run(const LayerCall& call) const override {
    run_safe_tiles(call);
    if (!direct_) return;
    direct_->convolve({call.x, call.weights, call.y, call.epilogue, direct_scratch_.in(call.scratch)},
                      unsafe_.in(call.scratch));
  }

 private:
  // Integers need no range guard.
  bool is_exact() const { return info(kernel_.input).is_integer(); }

  void transform_all_weights(const Weights& weights, float* to) const {
    const int64_t slices = divide_up(shape_.inputs, weights_.slice_inputs());
    cpu_.split(panels_.count() * slices, static_cast<double>(transformed_floats()) / 4, [&](Range range, int) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        const int64_t panel = i / slices;
        const int64_t first = i % slices * weights_.slice_inputs();
        weights_.transform(weights, panel, first,
                           to + panel * tiles_.points() * packed_stride() + first * panels_.padded(panel),
                           packed_stride());
      }
    });
  }

  void run_safe_tiles(LayerCall call) const {
    if (!keeps_weights_ && !late_weights_) {
      transform_all_weights(call.weights, packing_.in(call.scratch));
      call.weights.derived = reinterpret_cast<const std::byte*>(packing_.in(call.scratch));
    }
    if (shares_inputs_) {
      float* inputs = inputs_.in(call.scratch);
      cpu_.split(tiles_.count(), static_cast<double>(tiles_.points() * input_stride_) / 4,
                 [&](Range range, int) { transform_inputs(call, range, inputs + range.begin * tile_stride_); });
      cpu_.pool.run(groups_ * blocks_, [&](int64_t task, int thread) {
        const Range block = share(tiles_.count(), blocks_, task % blocks_);
        const bool is_last = task + 1 >= cpu_.own_tasks(groups_ * blocks_, thread).end;
        run_group(call, block, inputs + block.begin * tile_stride_, task / blocks_, is_last ? -1 : (task + 1) / blocks_,
                  thread);
      });
      return;
    }
    cpu_.pool.run(blocks_, [&](int64_t task, int thread) {
      const Range block = share(tiles_.count(), blocks_, task);
      transform_inputs(call, block, inputs_.in(call.scratch, thread));
      const int64_t afterwards = task + 1 >= cpu_.own_tasks(blocks_, thread).end ? -1 : 0;
      for (int64_t group = 0; group < groups_; ++group) {
        run_group(call, block, inputs_.in(call.scratch, thread), group, group + 1 < groups_ ? group + 1 : afterwards,
                  thread);
      }
    });
  }

  int64_t transformed_floats() const { return panels_.count() * tiles_.points() * packed_stride(); }
  int64_t packed_stride() const { return odd_stride(shape_.inputs * panels_.width()); }
  const float* packed_at(const float* packed, int64_t panel, int64_t point) const {
    return packed + (panel * tiles_.points() + point) * packed_stride();
  }
  Prefetch point_weights(const float* packed, int64_t panel, int64_t point) const {
    return {packed_at(packed, panel, point), shape_.inputs * panels_.padded(panel) * kFloatBytes};
  }
  Range panels_of(int64_t group) const { return share(panels_.count(), groups_, group); }
  int64_t sum_width() const { return divide_up(panels_.count(), groups_) * panels_.width(); }
  int64_t slice_stride() const { return odd_stride(weights_.slice_inputs() * panels_.width()); }

  // Many tiles: each task transforms a block of them and keeps it in L2 while all the weights stream by.
  // Few tiles: they are transformed once for everyone, and each thread reads only its own panels' weights.
  void choose_blocks() {
    const int64_t threads = cpu_.threads();
    const int64_t count = tiles_.count();
    shares_inputs_ =
        late_weights_ || (count < shape_.outputs && count <= 256) || count < 2 * threads * kernel_.tile_rows;
    const int64_t floats_per_tile = tiles_.points() * (panels_.width() + (shares_inputs_ ? 0 : tile_stride_));
    const int64_t least = (transformed_floats() > l2_floats() ? 4 : 2) * int64_t{kernel_.tile_rows};
    const int64_t most = std::max(l2_floats() / 2 / floats_per_tile, shares_inputs_ ? 64 : least);
    blocks_ = late_weights_ ? 1 : divide_up(count, most);
    if (!shares_inputs_) blocks_ = round_up(blocks_, threads);
    const auto deals_unevenly = [&] {
      const int64_t tasks = blocks_ * panels_.count();
      return round_up(tasks, threads) * 8 > tasks * 9;
    };
    while (shares_inputs_ && deals_unevenly() && count / (blocks_ + 1) >= kernel_.tile_rows) ++blocks_;
    blocks_ = std::min(blocks_, count);
  }

  // Tiles that come from beyond L2 are used for several narrow panels while they are near.
  void choose_groups() {
    groups_ = panels_.count();
    if (!streams_inputs_ || late_weights_) return;
    groups_ = divide_up(groups_, std::max<int64_t>(kGroupColumns / panels_.width(), 1));
    if (shares_inputs_) groups_ = std::min(round_up(groups_, 2 * int64_t{cpu_.threads()}), panels_.count());
  }

  void transform_inputs(const LayerCall& call, Range block, float* to) const {
    for (int64_t tile = block.begin; tile < block.end; ++tile) {
      // An unsafe tile is a row of each product like any other, but its sums are dropped.
      unsafe_.in(call.scratch)[tile] = direct_ && !tiles_.is_safe_input(micro_, call.x, tile);
      tiles_.transform_input(call.x, tile, {0, shape_.inputs}, to + (tile - block.begin) * tile_stride_, input_stride_);
    }
  }

  // The share of one of `panels` in the tiles that follow those of this point and slice.
  Prefetch next_tiles(const float* inputs, Range block, int64_t first, int64_t depth, int64_t point, Range panels,
                      int64_t panel) const {
    const Range rows = share(block.size(), panels.size(), panel - panels.begin);
    const int64_t offset = point + 1 < tiles_.points() ? (point + 1) * input_stride_ + first
                                                       : (first + depth < shape_.inputs ? first + depth : 0);
    return {inputs + offset + rows.begin * tile_stride_, depth * kFloatBytes, rows.size(), tile_stride_ * kFloatBytes};
  }

  // `afterwards` follows the last point's last panel.
  Prefetch next_packed(const float* packed, Range panels, int64_t panel, int64_t point, Prefetch afterwards) const {
    if (panel + 1 < panels.end) return point_weights(packed, panel + 1, point);
    return point + 1 < tiles_.points() ? point_weights(packed, panels.begin, point + 1) : afterwards;
  }

  // `next_group` is the one that this thread takes next, or -1. With late weights a group is one panel.
  void run_group(const LayerCall& call, Range block, const float* inputs, int64_t group, int64_t next_group,
                 int thread) const {
    const Range panels = panels_of(group);
    float* const sums = sums_.in(call.scratch, thread);
    const auto* transformed = reinterpret_cast<const float*>(call.weights.derived);
    float* const slice = late_weights_ ? packing_.in(call.scratch, thread) : nullptr;
    const int64_t width = sum_width();
    const int64_t step = late_weights_ ? weights_.slice_inputs() : shape_.inputs;
    const Prefetch afterwards = next_group < 0 || late_weights_
                                    ? call.upcoming_for(thread)
                                    : point_weights(transformed, panels_of(next_group).begin, 0);
    PanelProduct product{.rows = block.size(),
                         .a_step = 1,
                         .segments = kOneSegment,
                         .segment_count = 1,
                         .c_is_near = true,
                         .keeps_integers = is_exact()};
    for (int64_t first = 0; first < shape_.inputs; first += step) {
      if (late_weights_) weights_.transform(call.weights, panels.begin, first, slice, slice_stride());
      product.depth = std::min(step, shape_.inputs - first);
      product.accumulate = first > 0;
      for (int64_t point = 0; point < tiles_.points(); ++point) {
        product.a = {inputs + point * input_stride_ + first, tile_stride_};
        for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
          product.columns = product.b_stride = panels_.padded(panel);
          product.b = late_weights_ ? slice + point * slice_stride() : packed_at(transformed, panel, point);
          product.c = {sums + point * sum_stride_ + panels_.first(panel - panels.begin), width};
          if (streams_inputs_) product.next_a = next_tiles(inputs, block, first, product.depth, point, panels, panel);
          product.next_b = late_weights_ ? weights_.share_of_next(call.weights, panel, first, point)
                                         : next_packed(transformed, panels, panel, point, afterwards);
          kernel_.multiply(product);
        }
      }
    }
    const int64_t column = panels_.first(panels.begin);
    for (int64_t tile = block.begin; tile < block.end; ++tile) {
      if (unsafe_.in(call.scratch)[tile]) continue;
      const int64_t offset = tiles_.output_offset(tile) + column;
      variant_.output({tiles_.at_points<const float>(sums + (tile - block.begin) * width, sum_stride_),
                       {call.y + offset, shape_.height().y, shape_.width().y},
                       tiles_.output_rows(tile),
                       tiles_.output_columns(tile),
                       std::min(panels_.first(panels.end), shape_.outputs) - column,
                       shifted(call.epilogue, column, offset)});
    }
  }

  ConvShape shape_;
  WinogradKernels variant_;
  WinogradTiles tiles_;
  const MatrixKernel& kernel_;
  std::optional<DirectTiles> direct_;
  Panels panels_;
  WinogradWeights weights_;
  bool keeps_weights_;
  bool late_weights_;
  bool shares_inputs_ = false;
  /// Whether a block of transformed tiles is too large to stay in L2 from one panel to the next.
  bool streams_inputs_;

  int64_t tile_stride_;
  int64_t blocks_ = 1;
  /// Of panels.
  int64_t groups_;
  int64_t input_stride_;
  int64_t sum_stride_;
  Area<bool> unsafe_;
  Area<std::byte> direct_scratch_;
  Area<> inputs_, sums_, packing_;
};

}  // namespace

std::unique_ptr<Layer> plan_winograd(const ConvShape& shape, const ConvAlgorithm& algorithm,
                                     const LayerOptions& options, const CpuContext& cpu) {
  return std::make_unique<Winograd>(shape, algorithm, options, cpu);
}

}  // namespace kiln::kernels
