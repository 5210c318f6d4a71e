// The cost model that chooses between direct convolution and the Winograd variants.
#include "kernels/conv/winograd_weights.h"
#include "kernels/gemm/matrix_choice.h"

namespace kiln::kernels {
namespace {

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

std::optional<WinogradChoice> choose_winograd(const ConvShape& shape, const LayerOptions& options,
                                              const CpuContext& cpu) {
  // A window that is all padding must give exactly zero, which the guard does not see to.
  const auto is_plain = [&](const ConvAxis& axis) {
    return axis.stride == 1 && axis.dilation == 1 && axis.pad < axis.taps && axis.output - axis.pad <= axis.input;
  };
  const int64_t taps = shape.width().taps;
  if (shape.groups != 1 || !shape.is_planar() || shape.x_channel != 1 || shape.height().taps != taps ||
      !is_plain(shape.height()) || !is_plain(shape.width()) || shape.inputs == 0 ||
      shape.inputs % info(options.weights.format).per_word() != 0) {
    return std::nullopt;
  }
  // The transforms would turn an infinite weight's results into NaN.
  if (options.prepacked && !options.finite_weights) return std::nullopt;
  const auto lanes = static_cast<double>(cpu.micro->lanes);
  const double rate = cpu.micro->float_kernel().rate;
  const auto inputs = static_cast<double>(round_up(shape.inputs, cpu.micro->lanes));
  const auto outputs = static_cast<double>(round_up(shape.outputs, cpu.micro->lanes));
  const double pairs = static_cast<double>(shape.inputs) * outputs;
  const double stored = pairs * static_cast<double>(taps * taps);
  const int64_t pixels = shape.batch * shape.height().output * shape.width().output;
  const MatrixKernel& direct = choose_matrix_kernel(
      {pixels, shape.outputs, shape.taps() * shape.inputs, options.weights.format, options.products}, *cpu.micro);
  const double density = info(options.weights.format).per_word();
  double best_cycles = product_cycles(static_cast<double>(pixels), stored, direct.rate, density);
  std::optional<WinogradChoice> best;
  const auto consider = [&](const WinogradChoice& choice, double cycles) {
    if (cycles >= best_cycles) return;
    best_cycles = cycles;
    best.emplace(choice);
  };
  for (const WinogradKernels& variant : cpu.micro->winograd) {
    if (variant.taps != taps || (variant.points > 6 && !suits_eight_points(shape))) continue;

    const WinogradTiles tiles(shape, variant);
    const auto count = static_cast<double>(tiles.count());
    const auto points = static_cast<double>(tiles.points());
    const double transforms = count * points * (inputs + outputs) / lanes * kTransformCycles;
    const double each_call =
        points * pairs *
        (count / rate + (options.prepacked && getenv("XW") ? atof(getenv("XW")) : kWeightTransformCycles));
    consider({variant, false}, transforms + each_call +
                                   stored / density / kMemoryFloatsPerCycle /
                                       (options.prepacked && getenv("XM") ? atof(getenv("XM")) : 2));
    if (options.prepacked && options.may_derive)
      consider({variant, true}, transforms + product_cycles(count, points * pairs, rate));
  }
  return best;
}

}  // namespace kiln::kernels
