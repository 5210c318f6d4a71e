#include "kernels/conv/winograd_weights.h"

namespace kiln::kernels {
namespace {

// Weights transformed late come in slices that leave most of L2 to the tiles and their sums.
int64_t slice_depth(int64_t points, int64_t width) {
  return std::max<int64_t>(l2_floats() * 2 / 5 / (points * width) / kMaxLanes, 1) * kMaxLanes;
}

Contraction weights_of(ConvShape shape, const MatrixKernel& kernel) {
  shape.inputs *= kernel.depth_alignment;
  return as_contraction(shape);
}

}  // namespace

WinogradWeights::WinogradWeights(const WinogradTiles& tiles, const WinogradKernels& variant, const MatrixKernel& kernel,
                                 const LayerOptions& options, const CpuContext& cpu)
    : tiles_(tiles),
      variant_(variant),
      kernel_(kernel),
      micro_(*cpu.micro),
      packing_(weights_of(tiles.shape(), kernel), options.weights.format, layout_for(options.weights.format, kernel),
               cpu),
      prepacked_(options.prepacked),
      slice_inputs_(std::min(slice_depth(tiles.points(), packing_.panels().width()), tiles.shape().inputs)) {}

void WinogradWeights::gather(const Weights& weights, int64_t panel, int64_t tap, Range inputs, float* to) const {
  const ConvShape& shape = tiles_.shape();
  const Range depths = depths_of({tap * shape.inputs + inputs.begin, tap * shape.inputs + inputs.end});
  if (prepacked_) return kernel_.widen_weights(packing_.panel_of(weights, {}, 0, panel), packing_.rows_of(depths), to);
  const Panels& panels = packing_.panels();
  micro_.copy_block({weights.floats() + packing_.plain_offset(0, panel, depths.begin), shape.w_input, shape.w_output,
                     inputs.size(), panels.columns(panel), to, panels.padded(panel), true});
}

void WinogradWeights::transform(const Weights& weights, int64_t panel, int64_t first_input, float* to,
                                int64_t point_stride) const {
  const ConvShape& shape = tiles_.shape();
  const int64_t taps = variant_.taps;
  const int64_t inputs = std::min(slice_inputs_, shape.inputs - first_input);
  const int64_t width = packing_.panels().padded(panel);
  const auto apply = [&](Pixels<const float> from, int64_t input, int64_t floats) {
    variant_.weights({from, tiles_.at_points(to + input * width, point_stride), {0, taps}, {0, taps}, floats});
  };
  if (prepacked_ && packing_.format() == Format::Float32) {
    const float* first = weights.floats() + packing_.packed_offset(0, panel, first_input) / kFloatBytes;
    return apply({first, taps * shape.inputs * width, shape.inputs * width}, 0, inputs * width);
  }
  if (!prepacked_ && shape.w_output == 1) {
    const float* first = weights.floats() + packing_.plain_offset(0, panel, first_input);
    for (int64_t input = 0; input < inputs; ++input)
      apply({first + input * shape.w_input, shape.height().w, shape.width().w}, input,
            packing_.panels().columns(panel));
    return;
  }
  // Otherwise a few inputs at a time first become floats whose outputs run along the vectors.
  constexpr int64_t kTapFloats = kMaxLanes * (kMaxPanelWidth + 1);
  alignas(kCacheLine) float gathered[25 * kTapFloats];
  for (int64_t input = 0; input < inputs; input += kMaxLanes) {
    const int64_t count = std::min<int64_t>(kMaxLanes, inputs - input);
    for (int64_t tap = 0; tap < taps * taps; ++tap)
      gather(weights, panel, tap, {first_input + input, first_input + input + count}, gathered + tap * kTapFloats);
    apply({gathered, taps * kTapFloats, kTapFloats}, input, count * width);
  }
}

Prefetch WinogradWeights::source_of(const Weights& weights, int64_t panel, int64_t first_input) const {
  const int64_t inputs = tiles_.shape().inputs;
  Prefetch source = packing_.packed_source(weights.values, 0, panel,
                                           depths_of({first_input, std::min(first_input + slice_inputs_, inputs)}));
  source.count = tiles_.shape().taps();
  source.stride = info(packing_.format()).bytes(inputs * kernel_.depth_alignment * packing_.panels().padded(panel));
  return source;
}

Prefetch WinogradWeights::share_of_next(const Weights& weights, int64_t panel, int64_t first_input,
                                        int64_t point) const {
  const ConvShape& shape = tiles_.shape();
  const Panels& panels = packing_.panels();
  first_input += slice_inputs_;
  if (first_input >= shape.inputs) first_input = 0, ++panel;
  if (panel == panels.count()) return {};
  if (prepacked_) {
    const Prefetch whole = source_of(weights, panel, first_input);
    const int64_t tap = ((point + 1) * whole.count - 1) / tiles_.points();
    const Range points = share(tiles_.points(), whole.count, tap);
    const Range lines = share(divide_up(whole.bytes, kCacheLine), points.size(), point - points.begin);
    return {static_cast<const std::byte*>(whole.first) + tap * whole.stride + lines.begin * kCacheLine,
            lines.size() * kCacheLine};
  }
  if (shape.w_output != 1 && shape.w_input != 1) return {};
  return tiles_.share_of_weights(weights.floats(), {first_input, std::min(first_input + slice_inputs_, shape.inputs)},
                                 {panels.first(panel), panels.first(panel) + panels.columns(panel)}, point);
}

}  // namespace kiln::kernels
