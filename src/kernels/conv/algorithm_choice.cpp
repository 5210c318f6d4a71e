// The cost model that chooses between direct convolution and the Winograd variants.
#include "kernels/conv/winograd_weights.h"
#include "kernels/gemm/matrix_choice.h"

namespace kiln::kernels {
namespace {

// Estimates in one core's cycles. A vector through a transform costs about this many, loads and stores included.
constexpr double kTransformCycles = 5;
// Transformed weights go to L2 and back, which costs this many for each number.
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

// They overlap, but not wholly.
double with_traffic(double arithmetic, double words) {
  const double traffic = words / kMemoryFloatsPerCycle;
  return std::max(arithmetic, traffic) + 0.25 * std::min(arithmetic, traffic);
}

bool suits_winograd(const ConvShape& shape, const LayerOptions& options) {
  // A window that is all padding must give exactly zero, which the guard does not see to.
  const auto is_plain = [&](const ConvAxis& axis) {
    return axis.stride == 1 && axis.dilation == 1 && axis.pad < axis.taps && axis.output - axis.pad <= axis.input;
  };
  return shape.groups == 1 && shape.is_planar() && shape.x_channel == 1 && shape.height().taps == shape.width().taps &&
         is_plain(shape.height()) && is_plain(shape.width()) && shape.inputs > 0 &&
         shape.inputs % info(options.weights.format).per_word() == 0;
}

class Chooser {
 public:
  Chooser(const ConvShape& shape, const LayerOptions& options, const ProductNeeds& needs, const Microkernels& micro)
      : shape_(shape),
        options_(options),
        lanes_(micro.lanes),
        outputs_(static_cast<double>(round_up(shape.outputs, micro.lanes))),
        stored_words_(static_cast<double>(needs.depth) * outputs_ / info(options.weights.format).per_word()),
        best_{&choose_matrix_kernel(needs, micro)} {
    best_.cycles = with_traffic(cycles_of(*best_.kernel, needs), stored_words_);
  }

  const ConvAlgorithm& best() const { return best_; }

  void consider(const WinogradKernels& variant, const MatrixKernel& kernel) {
    if (variant.taps != shape_.width().taps) return;
    const WinogradTiles tiles(shape_, variant);
    const auto count = static_cast<double>(tiles.count());
    const auto points = static_cast<double>(tiles.points());
    const int64_t inputs = shape_.inputs / kernel.depth_alignment;
    const double words = points * static_cast<double>(inputs) * outputs_;
    const double products = count * words * kernel.depth_alignment / kernel.rate;
    const double transforms =
        count * points * (static_cast<double>(round_up(inputs, lanes_)) + outputs_) / lanes_ * kTransformCycles;
    const double each_call = words * kernel.depth_alignment * kWeightTransformCycles;
    take({&kernel, &variant, false, transforms + products + each_call + stored_words_ / kMemoryFloatsPerCycle / 2});
    // Kept in 16 bits, a transform is eight times the size of its weights, and must clearly pay for that.
    const double margin = info(kernel.input).is_integer() ? 1.2 : 1;
    if (options_.prepacked && options_.may_derive)
      take({&kernel, &variant, true, transforms + margin * with_traffic(products, words)});
  }

 private:
  void take(const ConvAlgorithm& algorithm) { best_ = algorithm.cycles < best_.cycles ? algorithm : best_; }

  const ConvShape& shape_;
  const LayerOptions& options_;
  int lanes_;
  double outputs_;
  double stored_words_;
  ConvAlgorithm best_;
};

}  // namespace

ConvAlgorithm choose_float_algorithm(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu) {
  ProductNeeds needs = float_needs(shape.pixels(), shape.outputs, shape.taps() * shape.inputs, options);
  if (shape.taps() > 1) needs.least_parts = 0;
  Chooser chooser(shape, options, needs, *cpu.micro);
  if (!options.winograd || !suits_winograd(shape, options)) return chooser.best();
  for (const WinogradKernels& variant : cpu.micro->winograd) {
    if (variant.points <= 6 || suits_eight_points(shape)) chooser.consider(variant, cpu.micro->float_kernel());
  }
  return chooser.best();
}

ConvAlgorithm choose_integer_algorithm(const ConvShape& shape, const LayerOptions& options, const CpuContext& cpu) {
  const int64_t depth = shape.taps() * round_up(shape.inputs, info(options.weights.format).per_word());
  Chooser chooser(shape, options, {shape.pixels(), shape.outputs, depth, options.weights, Format::UInt8}, *cpu.micro);
  // It is exact, so nothing that keeps a layer from Winograd in floats applies.
  const MatrixKernel& pairs =
      choose_matrix_kernel({shape.pixels(), shape.outputs, depth, {Format::Int16}, Format::Int16}, *cpu.micro);
  if (pairs.input == Format::Int16 && suits_winograd(shape, options) &&
      255 * options.weights.channel_sum < kMaxIntegerWinogradSum)
    chooser.consider(cpu.micro->integer_winograd, pairs);
  return chooser.best();
}

}  // namespace kiln::kernels
