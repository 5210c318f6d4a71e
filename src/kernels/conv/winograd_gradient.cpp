// At each point, the weights' gradient is the transformed inputs, transposed, times the transformed gradient.
#include "core/format.h"
#include "kernels/conv/direct_tiles.h"
#include "kernels/gemm/matrix_choice.h"

namespace kiln::kernels {
namespace {

// Input channels in one task. With a panel of outputs, their sums at all the points stay in L2.
constexpr int64_t kSliceInputs = 32;
// A round of tiles is deep enough to pay for transforming the sums back, and small enough to stay in L3.
constexpr int64_t kMinRoundTiles = 96;
constexpr int64_t kRoundFloats = int64_t{1} << 20;

// With no more tiles than this, the weights that are added to are farther away than the transformed gradients.
constexpr int64_t kFewTiles = 64;

class WinogradWeightGradient : public Layer {
 public:
  WinogradWeightGradient(const ConvShape& shape, const WinogradKernels& variant, const CpuContext& cpu)
      : Layer(cpu),
        shape_(shape),
        variant_(variant),
        tiles_(shape, variant),
        direct_(DirectTiles::weight_gradient(tiles_, cpu)),
        kernel_(choose_matrix_kernel({shape.inputs, shape.outputs, tiles_.count()}, micro_)),
        panels_(shape.outputs, kernel_),
        slices_(divide_up(shape.inputs, kSliceInputs)),
        rounds_(divide_up(tiles_.count(),
                          std::max(kMinRoundTiles, kRoundFloats / tiles_.points() / (shape.inputs + shape.outputs)))),
        input_stride_(odd_stride(divide_up(tiles_.count(), rounds_) * kSliceInputs)),
        gradient_stride_(odd_stride(divide_up(tiles_.count(), rounds_) * panels_.width())),
        sum_stride_(odd_stride(kSliceInputs * panels_.width())),
        inputs_(scratch_.add(tiles_.points() * input_stride_, slices_)),
        gradients_(scratch_.add(tiles_.points() * gradient_stride_, panels_.count())),
        sums_(scratch_.add(tiles_.points() * sum_stride_, cpu.threads())),
        unsafe_(scratch_.add<bool>(tiles_.count())),
        direct_scratch_(scratch_.add<std::byte>(direct_.scratch_bytes())) {}

  std::string name() const override {
    return message("winograd_gradient_f{}_{}x{}", variant_.outputs, variant_.taps, variant_.taps);
  }

  void run(const LayerCall& call) const override {
    const bool* unsafe = unsafe_.in(call.scratch);
    for (int64_t number = 0; number < rounds_; ++number) {
      const Range round = share(tiles_.count(), rounds_, number);
      const auto cycles = static_cast<double>(round.size() * tiles_.points() * (shape_.inputs + shape_.outputs)) / 4;
      cpu_.split(round.size(), cycles, [&](Range range, int) {
        for (int64_t place = range.begin; place < range.end; ++place) transform_tile(call, round.begin + place, place);
      });
      // Later rounds add to what the earlier ones wrote.
      Epilogue epilogue = call.epilogue;
      if (number > 0) epilogue.addend = call.y;
      if (number + 1 < rounds_ || std::count(unsafe, unsafe + tiles_.count(), true) > 0)
        epilogue.activation = Activation::None;
      cpu_.pool.run(slices_ * panels_.count(), [&](int64_t task, int thread) {
        run_block(call, epilogue, round.size(), task / panels_.count(), task % panels_.count(), thread);
      });
    }
    direct_.add_weight_gradient({call.x, call.weights, call.y, call.epilogue, direct_scratch_.in(call.scratch)},
                                unsafe);
  }

 private:
  Range inputs_of(int64_t slice) const {
    return {slice * kSliceInputs, std::min((slice + 1) * kSliceInputs, shape_.inputs)};
  }

  // An unsafe tile becomes zeros, which add nothing.
  void transform_tile(const LayerCall& call, int64_t tile, int64_t place) const {
    const Pixels<const float> dy{call.weights.floats() + tiles_.output_offset(tile), shape_.height().y,
                                 shape_.width().y};
    const Range rows = tiles_.output_rows(tile);
    const Range columns = tiles_.output_columns(tile);
    const bool is_safe = tiles_.is_safe_input(micro_, call.x, tile) &&
                         is_safe_to_mix(micro_, dy, rows.size(), columns.size(), shape_.outputs);
    unsafe_.in(call.scratch)[tile] = !is_safe;
    for (int64_t slice = 0; slice < slices_; ++slice) {
      float* to = inputs_.in(call.scratch, slice) + place * kSliceInputs;
      if (is_safe) {
        tiles_.transform_input(call.x, tile, inputs_of(slice), to, input_stride_);
      } else {
        tiles_.clear(kSliceInputs, to, input_stride_);
      }
    }
    for (int64_t panel = 0; panel < panels_.count(); ++panel) {
      float* to = gradients_.in(call.scratch, panel) + place * panels_.padded(panel);
      if (is_safe) {
        variant_.output_gradient({{dy.first + panels_.first(panel), dy.row_stride, dy.column_stride},
                                  tiles_.at_points(to, gradient_stride_),
                                  rows,
                                  columns,
                                  panels_.columns(panel)});
      } else {
        tiles_.clear(panels_.padded(panel), to, gradient_stride_);
      }
    }
  }

  void run_block(const LayerCall& call, const Epilogue& epilogue, int64_t depth, int64_t slice, int64_t panel,
                 int thread) const {
    const Range inputs = inputs_of(slice);
    const Range outputs{panels_.first(panel), panels_.first(panel) + panels_.columns(panel)};
    const int64_t width = panels_.padded(panel);
    float* sums = sums_.in(call.scratch, thread);
    PanelProduct product{.rows = inputs.size(),
                         .columns = width,
                         .a_step = kSliceInputs,
                         .segments = kOneSegment,
                         .segment_count = 1,
                         .depth = depth,
                         .b_stride = width,
                         .c_is_near = true};
    for (int64_t point = 0; point < tiles_.points(); ++point) {
      product.a = {inputs_.in(call.scratch, slice) + point * input_stride_, 1};
      product.b = gradients_.in(call.scratch, panel) + point * gradient_stride_;
      product.c = {sums + point * sum_stride_, width};
      if (depth > kFewTiles)
        product.next_a = {after_words(product.a.first, input_stride_), depth * kSliceInputs * kFloatBytes};
      product.next_b = depth > kFewTiles
                           ? Prefetch{after_words(product.b, gradient_stride_), depth * width * kFloatBytes}
                           : tiles_.share_of_weights(call.y, inputs, outputs, point);
      kernel_.multiply(product);
    }
    for (int64_t input = inputs.begin; input < inputs.end; ++input) {
      const int64_t offset = input * shape_.w_input + panels_.first(panel);
      variant_.weight_gradient({tiles_.at_points<const float>(sums + (input - inputs.begin) * width, sum_stride_),
                                {call.y + offset, shape_.height().w, shape_.width().w},
                                {0, variant_.taps},
                                {0, variant_.taps},
                                panels_.columns(panel),
                                shifted(epilogue, 0, offset)});
    }
  }

  ConvShape shape_;
  WinogradKernels variant_;
  WinogradTiles tiles_;
  DirectTiles direct_;
  const MatrixKernel& kernel_;
  Panels panels_;
  int64_t slices_;
  int64_t rounds_;
  int64_t input_stride_;
  int64_t gradient_stride_;
  int64_t sum_stride_;
  Area<> inputs_, gradients_, sums_;
  Area<bool> unsafe_;
  Area<std::byte> direct_scratch_;
};

}  // namespace

std::unique_ptr<Layer> plan_winograd_weight_gradient(const ConvShape& shape, const WinogradKernels& variant,
                                                     const CpuContext& cpu) {
  return std::make_unique<WinogradWeightGradient>(shape, variant, cpu);
}

}  // namespace kiln::kernels
