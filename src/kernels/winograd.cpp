// A Winograd convolution is one matrix product for each point: transformed tiles times transformed weights.
#include <limits>

#include "core/format.h"
#include "kernels/direct_tiles.h"

namespace kiln::kernels {
namespace {

// With this few tiles, transforming each weight where it is used beats a pass that stores them all.
constexpr int64_t kMaxTilesForLateWeights = 128;
constexpr int64_t kGroupColumns = 64;

// Weights transformed late come in slices that leave most of L2 to the tiles and their sums.
int64_t slice_depth(int64_t points, int64_t width) {
  return std::max<int64_t>(l2_floats() * 2 / 5 / (points * width) / kMaxLanes, 1) * kMaxLanes;
}

class Winograd : public Layer {
 public:
  Winograd(const ConvShape& shape, const WinogradKernels& variant, const LayerOptions& options, const Machine& machine)
      : Layer(machine),
        shape_(shape),
        variant_(variant),
        tiles_(shape, variant),
        direct_(DirectTiles::forward(tiles_, options, machine)),
        panels_(shape.outputs, micro_),
        prepacked_(options.prepacked),
        late_weights_(!prepacked_ && tiles_.count() <= kMaxTilesForLateWeights),
        slice_inputs_(std::min(slice_depth(tiles_.points(), panels_.width()), shape.inputs)),
        tile_stride_(round_up(shape.inputs, kMaxLanes)) {
    choose_blocks();
    const int64_t block_tiles = divide_up(tiles_.count(), blocks_);
    streams_inputs_ = block_tiles * tiles_.points() * tile_stride_ > l2_floats() / 3;
    choose_groups();
    input_stride_ = WinogradTiles::point_stride((shares_inputs_ ? tiles_.count() : block_tiles) * tile_stride_);
    sum_stride_ = WinogradTiles::point_stride(block_tiles * sum_width());
    unsafe_ = scratch_.add<bool>(tiles_.count());
    // The direct pass comes last, and takes over the memory of all that follows here.
    direct_scratch_ = scratch_.add<std::byte>(0);
    const int64_t least_bytes = scratch_.bytes() + direct_.scratch_bytes();
    inputs_ = scratch_.add(tiles_.points() * input_stride_, shares_inputs_ ? 1 : machine.threads());
    sums_ = scratch_.add(tiles_.points() * sum_stride_, machine.threads());
    if (late_weights_) packing_ = scratch_.add(tiles_.points() * slice_stride(), machine.threads());
    if (!late_weights_ && !prepacked_) packing_ = scratch_.add(transformed_floats());
    scratch_.add<std::byte>(std::max<int64_t>(least_bytes - scratch_.bytes(), 0));
  }

  std::string name() const override {
    return message("winograd_f{}_{}x{}", variant_.outputs, variant_.taps, variant_.taps);
  }
  std::string packing_name() const override {
    return message("{} in panels of {}, then {}", name(), panels_.width(), direct_.packer().packing_name());
  }
  int64_t packed_floats() const override { return transformed_floats() + direct_.packer().packed_floats(); }

  void pack(const float* weights, float* packed) const override {
    transform_all_weights(weights, packed);
    direct_.packer().pack(weights, packed + transformed_floats());
  }

  Prefetch first_weights(const float* packed, int slot) const override {
    const int64_t group = shares_inputs_ ? machine_.own_tasks(groups_ * blocks_, slot).begin / blocks_ : 0;
    return group < groups_ ? point_weights(packed, panels_of(group).begin, 0) : Prefetch();
  }

  void run(const LayerCall& call) const override {
    run_safe_tiles(call);
    direct_.convolve({call.x, call.weights + (prepacked_ ? transformed_floats() : 0), call.y, call.epilogue,
                      direct_scratch_.in(call.scratch)},
                     unsafe_.in(call.scratch));
  }

 private:
  void transform_all_weights(const float* weights, float* packed) const {
    const int64_t slices = divide_up(shape_.inputs, slice_inputs_);
    machine_.split(panels_.count() * slices, static_cast<double>(transformed_floats()) / 4, [&](Range range, int) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        const int64_t panel = i / slices;
        const int64_t first = i % slices * slice_inputs_;
        transform_weights(weights, panel, first,
                          packed + panel * tiles_.points() * packed_stride() + first * panels_.padded(panel),
                          packed_stride());
      }
    });
  }

  void run_safe_tiles(LayerCall call) const {
    if (!prepacked_ && !late_weights_) {
      transform_all_weights(call.weights, packing_.in(call.scratch));
      call.weights = packing_.in(call.scratch);
    }
    if (shares_inputs_) {
      float* inputs = inputs_.in(call.scratch);
      machine_.split(tiles_.count(), static_cast<double>(tiles_.points() * input_stride_) / 4,
                     [&](Range range, int) { transform_inputs(call, range, inputs + range.begin * tile_stride_); });
      machine_.pool.run(groups_ * blocks_, [&](int64_t task, int slot) {
        const Range block = share(tiles_.count(), blocks_, task % blocks_);
        const bool is_last = task + 1 >= machine_.own_tasks(groups_ * blocks_, slot).end;
        run_group(call, block, inputs + block.begin * tile_stride_, task / blocks_, is_last ? -1 : (task + 1) / blocks_,
                  slot);
      });
      return;
    }
    machine_.pool.run(blocks_, [&](int64_t task, int slot) {
      const Range block = share(tiles_.count(), blocks_, task);
      transform_inputs(call, block, inputs_.in(call.scratch, slot));
      const int64_t afterwards = task + 1 >= machine_.own_tasks(blocks_, slot).end ? -1 : 0;
      for (int64_t group = 0; group < groups_; ++group) {
        run_group(call, block, inputs_.in(call.scratch, slot), group, group + 1 < groups_ ? group + 1 : afterwards,
                  slot);
      }
    });
  }

  int64_t transformed_floats() const { return panels_.count() * tiles_.points() * packed_stride(); }
  int64_t packed_stride() const { return WinogradTiles::point_stride(shape_.inputs * panels_.width()); }
  const float* packed_at(const float* packed, int64_t panel, int64_t point) const {
    return packed + (panel * tiles_.points() + point) * packed_stride();
  }
  Prefetch point_weights(const float* packed, int64_t panel, int64_t point) const {
    return {packed_at(packed, panel, point), shape_.inputs * panels_.padded(panel) * kFloatBytes};
  }
  Range panels_of(int64_t group) const { return share(panels_.count(), groups_, group); }
  int64_t sum_width() const { return divide_up(panels_.count(), groups_) * panels_.width(); }
  int64_t slice_stride() const { return WinogradTiles::point_stride(slice_inputs_ * panels_.width()); }

  // Many tiles: each task transforms a block of them and keeps it in L2 while all the weights stream by.
  // Few tiles: they are transformed once for everyone, and each thread reads only its own panels' weights.
  void choose_blocks() {
    const int64_t threads = machine_.threads();
    const int64_t count = tiles_.count();
    shares_inputs_ =
        late_weights_ || (count < shape_.outputs && count <= 256) || count < 2 * threads * micro_.tile_rows;
    const int64_t floats_per_tile = tiles_.points() * (panels_.width() + (shares_inputs_ ? 0 : tile_stride_));
    const int64_t least = (transformed_floats() > l2_floats() ? 4 : 2) * int64_t{micro_.tile_rows};
    const int64_t most = std::max(l2_floats() / 2 / floats_per_tile, shares_inputs_ ? 64 : least);
    blocks_ = late_weights_ ? 1 : divide_up(count, most);
    if (!shares_inputs_) blocks_ = round_up(blocks_, threads);
    const auto deals_unevenly = [&] {
      const int64_t tasks = blocks_ * panels_.count();
      return round_up(tasks, threads) * 8 > tasks * 9;
    };
    while (shares_inputs_ && deals_unevenly() && count / (blocks_ + 1) >= micro_.tile_rows) ++blocks_;
    blocks_ = std::min(blocks_, count);
  }

  // Tiles that come from beyond L2 are used for several narrow panels while they are near.
  void choose_groups() {
    groups_ = panels_.count();
    if (!streams_inputs_ || late_weights_) return;
    groups_ = divide_up(groups_, std::max<int64_t>(kGroupColumns / panels_.width(), 1));
    if (shares_inputs_) groups_ = std::min(round_up(groups_, 2 * int64_t{machine_.threads()}), panels_.count());
  }

  void transform_inputs(const LayerCall& call, Range block, float* to) const {
    for (int64_t tile = block.begin; tile < block.end; ++tile) {
      // An unsafe tile is a row of each product like any other, but its sums are dropped.
      unsafe_.in(call.scratch)[tile] = !tiles_.is_safe_input(micro_, call.x, tile);
      tiles_.transform_input(call.x, tile, {0, shape_.inputs}, to + (tile - block.begin) * tile_stride_, input_stride_);
    }
  }

  // One slice of one panel's weights.
  void transform_weights(const float* weights, int64_t panel, int64_t first_input, float* to,
                         int64_t point_stride) const {
    const int64_t taps = variant_.taps;
    const int64_t inputs = std::min(slice_inputs_, shape_.inputs - first_input);
    const int64_t width = panels_.padded(panel);
    weights += panels_.first(panel) * shape_.w_output + first_input * shape_.w_input;
    if (shape_.w_output == 1) {
      for (int64_t input = 0; input < inputs; ++input) {
        variant_.weights({{weights + input * shape_.w_input, shape_.height().w, shape_.width().w},
                          tiles_.at_points(to + input * width, point_stride),
                          {0, taps},
                          {0, taps},
                          panels_.columns(panel)});
      }
      return;
    }
    // Otherwise a few inputs at a time are first turned so that the outputs run along the vectors.
    constexpr int64_t kTapFloats = kMaxLanes * (4 * kMaxLanes + 1);
    alignas(kCacheLine) float turned[25 * kTapFloats];
    for (int64_t input = 0; input < inputs; input += kMaxLanes) {
      const int64_t count = std::min<int64_t>(kMaxLanes, inputs - input);
      for (int64_t tap = 0; tap < taps * taps; ++tap) {
        micro_.copy_block(
            {weights + input * shape_.w_input + tap / taps * shape_.height().w + tap % taps * shape_.width().w,
             shape_.w_input, shape_.w_output, count, panels_.columns(panel), turned + tap * kTapFloats, width, true});
      }
      variant_.weights({{turned, taps * kTapFloats, kTapFloats},
                        tiles_.at_points(to + input * width, point_stride),
                        {0, taps},
                        {0, taps},
                        count * width});
    }
  }

  // This point's share of the weights that the next slice is transformed from.
  Prefetch next_weights(const float* weights, int64_t panel, int64_t first, int64_t point) const {
    first += slice_inputs_;
    if (first >= shape_.inputs) first = 0, ++panel;
    if (panel == panels_.count() || (shape_.w_output != 1 && shape_.w_input != 1)) return {};
    return tiles_.share_of_weights(weights, {first, std::min(first + slice_inputs_, shape_.inputs)},
                                   {panels_.first(panel), panels_.first(panel) + panels_.columns(panel)}, point);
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
                 int slot) const {
    const Range panels = panels_of(group);
    float* const sums = sums_.in(call.scratch, slot);
    float* const slice = late_weights_ ? packing_.in(call.scratch, slot) : nullptr;
    const int64_t width = sum_width();
    const int64_t step = late_weights_ ? slice_inputs_ : shape_.inputs;
    const Prefetch afterwards = next_group < 0 || late_weights_
                                    ? call.upcoming_for(slot)
                                    : point_weights(call.weights, panels_of(next_group).begin, 0);
    PanelProduct product{
        .rows = block.size(), .a_step = 1, .segments = kOneSegment, .segment_count = 1, .c_is_near = true};
    for (int64_t first = 0; first < shape_.inputs; first += step) {
      if (late_weights_) transform_weights(call.weights, panels.begin, first, slice, slice_stride());
      product.depth = std::min(step, shape_.inputs - first);
      product.accumulate = first > 0;
      for (int64_t point = 0; point < tiles_.points(); ++point) {
        product.a = {inputs + point * input_stride_ + first, tile_stride_};
        for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
          product.columns = product.b_stride = panels_.padded(panel);
          product.b = late_weights_ ? slice + point * slice_stride() : packed_at(call.weights, panel, point);
          product.c = {sums + point * sum_stride_ + panels_.first(panel - panels.begin), width};
          if (streams_inputs_) product.next_a = next_tiles(inputs, block, first, product.depth, point, panels, panel);
          product.next_b = late_weights_ ? next_weights(call.weights, panel, first, point)
                                         : next_packed(call.weights, panels, panel, point, afterwards);
          micro_.multiply_panel(product);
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
  DirectTiles direct_;
  Panels panels_;
  bool prepacked_;
  bool late_weights_;
  bool shares_inputs_ = false;
  /// Whether a block of transformed tiles is too large to stay in L2 from one panel to the next.
  bool streams_inputs_;
  int64_t slice_inputs_;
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

// Estimates in one core's cycles. A vector through a transform costs about this many, loads and stores included.
constexpr double kTransformCycles = 5;
// Transformed weights go to L2 and back, which costs this many for each float.
constexpr double kWeightTransformCycles = 0.45;
constexpr double kMemoryFloatsPerCycle = 1.5;

// Eight points round four times as badly as six, and save little where the transforms are most of the work. A deep
// network amplifies each layer's rounding, so a 3x3 window takes them only in a heavy layer on a large image: a network
// can afford few of those, and they gain the most.
bool suits_eight_points(const ConvShape& shape) {
  constexpr int64_t kMinInputs = 64;
  constexpr int64_t kMinPixels = 10'000;
  constexpr double kMinProducts = 1e9;
  const int64_t pixels = shape.height().output * shape.width().output;
  const double products =
      static_cast<double>(pixels) * static_cast<double>(shape.taps() * shape.inputs * shape.outputs);
  return shape.inputs >= kMinInputs && (shape.width().taps > 3 || (pixels >= kMinPixels && products >= kMinProducts));
}

// `rate` is in products a cycle, and `density` in weights a word.
double product_cycles(double rows, double weights, double rate, double density = 1) {
  const double arithmetic = rows * weights / rate;
  const double traffic = weights / density / kMemoryFloatsPerCycle;
  return std::max(arithmetic, traffic) + 0.25 * std::min(arithmetic, traffic);  // they overlap, but not wholly
}

}  // namespace

const WinogradKernels* choose_winograd(const ConvShape& shape, const LayerOptions& options, const Machine& machine) {
  // A window that is all padding must give exactly zero, which the guard does not see to.
  const auto is_plain = [&](const ConvAxis& axis) {
    return axis.stride == 1 && axis.dilation == 1 && axis.pad < axis.taps && axis.output - axis.pad <= axis.input;
  };
  const int64_t taps = shape.width().taps;
  if (shape.groups != 1 || !shape.is_planar() || shape.x_channel != 1 || shape.height().taps != taps ||
      !is_plain(shape.height()) || !is_plain(shape.width()) || shape.inputs == 0) {
    return nullptr;
  }
  // The transforms would turn an infinite weight's results into NaN.
  if (options.prepacked && !options.finite_weights) return nullptr;
  const auto lanes = static_cast<double>(machine.micro->lanes);
  const double rate = products_per_cycle(*machine.micro);
  const auto inputs = static_cast<double>(round_up(shape.inputs, machine.micro->lanes));
  const auto outputs = static_cast<double>(round_up(shape.outputs, machine.micro->lanes));
  const double pairs = static_cast<double>(shape.inputs) * outputs;
  const double stored = pairs * static_cast<double>(taps * taps);
  double best_cycles = product_cycles(static_cast<double>(shape.batch * shape.height().output * shape.width().output),
                                      stored, options.rounds_on(machine) ? 2 * rate : rate, per_word(options.weights));
  const WinogradKernels* best = nullptr;
  for (const WinogradKernels& variant : machine.micro->winograd) {
    if (variant.taps != taps || (variant.points > 6 && !suits_eight_points(shape))) continue;

    const WinogradTiles tiles(shape, variant);
    const auto count = static_cast<double>(tiles.count());
    const auto points = static_cast<double>(tiles.points());
    double cycles = count * points * (inputs + outputs) / lanes * kTransformCycles;
    if (options.prepacked) {
      cycles += product_cycles(count, points * pairs, rate);
    } else {
      cycles += points * pairs * (count / rate + kWeightTransformCycles) + stored / kMemoryFloatsPerCycle / 2;
    }
    if (cycles >= best_cycles) continue;
    best_cycles = cycles;
    best = &variant;
  }
  return best;
}

std::unique_ptr<Layer> plan_winograd(const ConvShape& shape, const WinogradKernels& variant,
                                     const LayerOptions& options, const Machine& machine) {
  return std::make_unique<Winograd>(shape, variant, options, machine);
}

}  // namespace kiln::kernels
