#include <cmath>

#include "harness.h"
#include "ir/windows.h"
#include "kernels/conv/convolution.h"

namespace kiln::testing {
namespace {

struct Convolution {
  Sizes x;
  Sizes weights;
  Attributes attributes;

  Sizes result() const {
    const Type input{DType::Float32, to_shape(x)};
    const Type taps{DType::Float32, to_shape(weights)};
    return evaluate(infer_type(Op::Conv, std::vector{&input, &taps}, attributes).shape, {});
  }
};

Convolution random_convolution(Case& test, int64_t groups, int64_t inputs, int64_t outputs) {
  const int64_t rank = test.pick({1, 2, 2, 2, 3});
  Convolution conv{{test.pick(1, 3), groups * inputs}, {groups * outputs, inputs}, {}};
  Window window;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t taps = rank == 3 ? test.pick(1, 3) : test.pick({1, 2, 3, 3, 4, 5, 7});
    window.stride.push_back(test.pick({1, 1, 2, 2, 3}));
    window.dilation.push_back(test.pick({1, 1, 1, 2, 3}));
    window.pad_before.push_back(test.pick(0, taps));
    window.pad_after.push_back(test.coin() ? window.pad_before.back() : test.pick(0, 2));
    const int64_t least = (taps - 1) * window.dilation.back() + 1 - window.pad_before.back() - window.pad_after.back();
    conv.x.push_back(std::max<int64_t>(least, 1) + test.pick(0, axis + 1 == rank ? 22 : 4));
    conv.weights.push_back(taps);
  }
  conv.attributes = attributes_of(window).with("groups", groups);
  return conv;
}

Convolution any_convolution(Case& test, int kind) {
  if (kind == 0) return random_convolution(test, 1, test.pick({1, 3, 7, 16, 37}), test.pick({1, 5, 16, 17, 48, 67}));
  if (kind == 1) return random_convolution(test, test.pick(2, 5), test.pick({1, 2, 5}), test.pick({1, 3, 16}));
  return random_convolution(test, test.pick({1, 2, 3, 7, 16, 19, 40}), 1, test.pick({1, 1, 1, 2, 3}));
}

Convolution winograd_candidate(Case& test) {
  const int64_t taps = test.pick({3, 3, 3, 5});
  const int64_t pad = test.pick(0, taps / 2 + 1);
  const int64_t side = test.pick({5, 7, 13, 23, 37});
  const int64_t inputs = side > 13 ? test.pick({29, 64, 67}) : test.pick({37, 64, 83});
  return {{test.pick(1, 2), inputs, side, side + test.pick(0, 3)},
          {test.pick({31, 48, 70}), inputs, taps, taps},
          square_window(1, pad)};
}

Value forward(Case& test, const Convolution& conv) {
  const Value x = test.scrambled_input(conv.x);
  return test.with_epilogue(test.graph.add(Op::Conv, {x, test.weights(conv.weights)}, conv.attributes), 1);
}

Value transposed(Case& test, const Convolution& conv) {
  const Value dy = test.scrambled_input(conv.result());
  const Attributes attributes = conv.attributes.with("size", Shape(conv.x.begin() + 2, conv.x.end()));
  return test.with_epilogue(test.graph.add(Op::ConvTranspose, {dy, test.weights(conv.weights)}, attributes), 1);
}

Value weight_gradient(Case& test, const Convolution& conv) {
  const Value x = test.scrambled_input(conv.x);
  const Attributes attributes = conv.attributes.with("kernel", Shape(conv.weights.begin() + 2, conv.weights.end()));
  return test.graph.add(Op::ConvWeightGrad, {x, test.scrambled_input(conv.result())}, attributes);
}

using Builder = Value (*)(Case&, const Convolution&);

void expect_exact_on_odd_shapes(Builder build) {
  for (int seed = 0; seed < 240; ++seed) {
    Case test(seed);
    EXPECT_FALSE(test.expect_match({build(test, any_convolution(test, seed % 3))}, 0).contains("reference"));
  }
}

void expect_pixels_folded(Builder build) {
  int folded = 0;
  for (int seed = 0; seed < 12; ++seed) {
    Case test(seed);
    const int64_t channels = test.pick(1, 3);
    const bool is_sound = seed % 2 == 0;
    const Window window{{1, 1}, {1, test.pick(1, 2)}, {is_sound ? 0 : 1, test.pick(0, 3)}, {0, test.pick(0, 3)}};
    const Convolution conv{
        {test.pick(1, 2), channels, is_sound ? 1 : 4, is_sound ? test.pick(4100, 4400) : test.pick(60, 190)},
        {channels, 1, is_sound ? 1 : 3, test.pick(2, 9)},
        attributes_of(window).with("groups", channels)};
    folded += any_has(test.expect_match({build(test, conv)}, 0), "folded") ? 1 : 0;
  }
  EXPECT_GE(folded, 6);  // the others' pixels do not lie side by side
}

TEST(Convolution, FewChannelsFoldPixelsIntoVectors) {
  for (const Builder build : {forward, transposed, weight_gradient}) expect_pixels_folded(build);
}

TEST(Convolution, Float64HasAKernel) {
  for (int seed = 0; seed < 45; ++seed) {
    Case test(seed);
    const Convolution conv = any_convolution(test, seed % 3);
    const auto input = [&](const Sizes& shape) { return test.input(test.whole_numbers(shape, DType::Float64)); };
    const Value x = input(conv.x);
    const Value weights = input(conv.weights);
    const Value dy = input(conv.result());
    const std::set<std::string> kernels = test.expect_match(
        {test.graph.add(Op::Conv, {x, weights}, conv.attributes),
         test.graph.add(Op::ConvTranspose, {dy, weights}, conv.attributes.with("size", x.shape().without_first(2))),
         test.graph.add(Op::ConvWeightGrad, {x, dy}, conv.attributes.with("kernel", weights.shape().without_first(2)))},
        0);
    EXPECT_TRUE(kernels.contains("float64_gemm"));
  }
}

// Returns how many Winograd variants ran.
int64_t expect_close_with_winograd(Builder build) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 40; ++seed) {
    Case test(seed);
    // The clamp in an epilogue makes the largest result small, and so the tolerance wide.
    kernels.merge(test.expect_match({build(test, winograd_candidate(test))}, 3e-4, true));
  }
  return std::ranges::count_if(kernels,
                               [](const std::string& name) { return name.find("winograd") != std::string::npos; });
}

TEST(Convolution, IsExactOnOddShapes) { expect_exact_on_odd_shapes(forward); }
TEST(Convolution, TransposedIsExactOnOddShapes) { expect_exact_on_odd_shapes(transposed); }
TEST(Convolution, WeightGradientIsExactOnOddShapes) { expect_exact_on_odd_shapes(weight_gradient); }
TEST(Winograd, IsClose) { EXPECT_GE(expect_close_with_winograd(forward), 3); }
TEST(Winograd, TransposedIsClose) { EXPECT_GE(expect_close_with_winograd(transposed), 3); }
TEST(Winograd, WeightGradientIsClose) { EXPECT_GE(expect_close_with_winograd(weight_gradient), 2); }

Tensor result_of(const kernels::Layer& layer, const Tensor& x, const Tensor& weights, const Sizes& shape) {
  const Tensor y = Tensor::empty(DType::Float32, shape);
  const Tensor scratch = Tensor::empty(DType::UInt8, {layer.scratch_bytes()});
  layer.run({x.data<float>(), {weights.bytes()}, y.data<float>(), {}, scratch.bytes()});
  return y;
}

// The cost model takes some variants only for layers too large to test.
TEST(Winograd, EveryVariantMatchesDirectConvolution) {
  constexpr int64_t kSide = 17;
  constexpr int64_t kChannels = 19;
  Case test(0);
  const Sizes image{kSide, kSide, kChannels};
  const Tensor x = test.whole_numbers(image);
  const Tensor dy = test.whole_numbers(image);
  x.data<float>()[0] = NAN;
  for (const kernels::Microkernels& set : all_instruction_sets()) {
    const kernels::CpuContext cpu{&set, ThreadPool(2)};
    for (const kernels::WinogradKernels& variant : set.winograd) {
      const int64_t taps = variant.taps;
      const auto axis = [&](int64_t pixel_step, int64_t tap_step) {
        return kernels::ConvAxis{.input = kSide,
                                 .output = kSide,
                                 .taps = taps,
                                 .pad = taps / 2,
                                 .x = pixel_step * kChannels,
                                 .w = tap_step * kChannels * kChannels,
                                 .y = pixel_step * kChannels};
      };
      const kernels::ConvShape shape{.batch = 1,
                                     .groups = 1,
                                     .inputs = kChannels,
                                     .outputs = kChannels,
                                     .axes = {kernels::ConvAxis{}, axis(kSide, taps), axis(1, 1)},
                                     .x_channel = 1,
                                     .w_output = 1,
                                     .w_input = kChannels};
      const Tensor weights = test.whole_numbers({taps, taps, kChannels, kChannels});
      const kernels::LayerOptions direct{.winograd = false};
      EXPECT_LE(
          relative_error(result_of(*plan_winograd(shape, {&set.float_kernel(), &variant}, {}, cpu), x, weights, image),
                         result_of(*plan_convolution(shape, direct, cpu), x, weights, image)),
          1e-4);
      EXPECT_LE(relative_error(result_of(*plan_winograd_weight_gradient(shape, variant, cpu), x, dy, weights.shape()),
                               result_of(*plan_weight_gradient(shape, direct, cpu), x, dy, weights.shape())),
                1e-4);
    }
  }
}

TEST(Convolution, KeepsANaNInEveryWindowPositionAndLane) {
  constexpr int64_t kChannels = 19;
  for (int64_t place = 0; place < kChannels * 9; ++place) {
    Case test(static_cast<int>(place));
    const Tensor image = test.whole_numbers({1, kChannels, 3, 3});
    image.data<float>()[place] = NAN;
    const Value x = test.input(image);
    const Attributes window = attributes_of({{1, 1}, {1, 1}, {1, 1}, {1, 1}});
    const auto convolve = [&](int64_t groups) {
      const Value weights = constant(test.graph, test.whole_numbers({kChannels, kChannels / groups, 3, 3}));
      return clamp(test.graph.add(Op::Conv, {x, weights}, window.with("groups", groups)), 0, 6);
    };
    test.expect_match({convolve(1), convolve(kChannels)}, 0);
  }
}

// An image with a rectangle of zeros, and one element that is not finite.
Value damaged_image(Case& test, const Sizes& shape, float value) {
  const Tensor image = test.whole_numbers(shape);
  const int64_t top = test.pick(0, shape[2] - 1);
  const int64_t left = test.pick(0, shape[3] - 1);
  for (int64_t i = 0; i < image.size(); ++i) {
    if (i / shape[3] % shape[2] >= top && i % shape[3] >= left) image.data<float>()[i] = 0;
  }
  image.data<float>()[test.pick(0, image.size() - 1)] = value;
  return test.input(image);
}

TEST(Winograd, KeepsWhatIsNotFiniteInItsWindow) {
  for (int seed = 0; seed < 18; ++seed) {
    Case test(seed);
    const Convolution conv = winograd_candidate(test);
    const float value = seed % 2 == 0 ? NAN : INFINITY;
    const Value x = damaged_image(test, conv.x, value);
    const Value dy = damaged_image(test, conv.result(), 1);
    const Attributes kernel = conv.attributes.with("kernel", Shape(conv.weights.begin() + 2, conv.weights.end()));
    const Value y = seed % 3 == 0 ? test.graph.add(Op::ConvWeightGrad, {x, dy}, kernel)
                                  : test.with_epilogue(
                                        test.graph.add(Op::Conv, {x, test.weights(conv.weights)}, conv.attributes), 1);
    test.expect_match({y}, 3e-4, true);
  }
}

}  // namespace
}  // namespace kiln::testing
