#include <cmath>

#include "core/elements.h"
#include "engine/cpu/backend.h"
#include "engine/engine.h"
#include "harness.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "ir/windows.h"
#include "passes/quantize.h"
#include "reference/interpreter.h"

namespace kiln::testing {
namespace {

bool any_has(const std::set<std::string>& kernels, const std::string& part) {
  return std::ranges::any_of(kernels, [&](const std::string& name) { return name.find(part) != std::string::npos; });
}

// Integers reach both ends of their range, where a product that saturates would show.
Value numbers_of(Case& test, Format format, Sizes shape) {
  const FormatInfo row = info(format);
  std::vector<float> values(element_count(shape));
  for (float& value : values) {
    const int64_t end = test.coin() ? test.pick({row.min, row.max}) : test.pick(row.min, row.max);
    value = static_cast<float>(row.is_integer() ? end : test.pick(-3, 3));
  }
  shape.back() /= row.per_element();
  const Tensor stored = Tensor::empty(row.dtype, shape);
  encode(format, values.data(), std::ssize(values), stored.bytes(), 0);
  return constant(test.graph, stored);
}

Tensor powers_of_two(Case& test, const Sizes& shape, const Sizes& exponents, DType dtype = DType::Float32) {
  std::vector<double> values(element_count(shape));
  for (double& value : values) value = std::ldexp(1.0, static_cast<int>(test.pick(exponents)));
  return tensor_of(dtype, shape, values);
}

// Form 0 has bfloat16 weights, 1 has int8 ones, and 2 rounds its input too.
Value quantized(Case& test, Op op, int form, Value x, const Sizes& shape, const Attributes& attributes = {}) {
  const Format format = form == 0 ? Format::BFloat16 : Format::Int8;
  Sizes one_each(shape.size(), 1);
  one_each[0] = shape[0];
  const Tensor factors = powers_of_two(test, one_each, {-3, -2});
  std::optional<Value> scales;
  if (form > 0) scales = constant(test.graph, factors);
  if (form == 2) {
    const int axis = x.axis(op == Op::Conv ? 1 : -1);
    const Tensor steps = powers_of_two(test, {x.size(axis).constant()}, test.coin() ? Sizes{-1, 3, 5, 7} : Sizes{6});
    std::tie(x, scales) = rounded_to_bytes(x, steps, axis, test.pick({0, 1, 77, 128, 255}), factors);
  }
  const Value weights = dequantize(numbers_of(test, format, shape), format, scales);
  return test.graph.add(op, {x, op == Op::Conv ? weights : transpose(weights)}, attributes);
}

TEST(Precision, MatrixProductsAreExact) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 150; ++seed) {
    Case test(seed);
    const int form = seed % 3;
    const int64_t depth = test.pick({1, 3, 17, 64, 131, form == 2 ? 250 : 1100});
    const Value x = test.scrambled_input({test.pick({1, 1, 2}), test.pick({1, 1, 5, 7, 70}), depth});
    const Value y = quantized(test, Op::MatMul, form, x, {test.pick({1, 15, 33, 64, 149}), depth});
    kernels.merge(test.expect_match({test.with_epilogue(y, 2)}, 0));
  }
  for (const char* name : {"int8_gemm", "_int8_weights", "_bf16_weights", "gemv_int8", "gemv_bf16"})
    EXPECT_TRUE(any_has(kernels, name)) << name;
  EXPECT_FALSE(kernels.contains("reference"));
}

TEST(Precision, DeepAndWideProductsMatch) {
  for (int seed = 0; seed < 12; ++seed) {
    Case test(seed);
    const Sizes size = seed % 2 == 0 ? Sizes{9, 7001, 20} : Sizes{1, 40, 9001};
    const Value x = test.scrambled_input({size[0], size[1]});
    test.expect_match({quantized(test, Op::MatMul, seed % 3, x, {size[2], size[1]})}, 3e-7);
  }
}

Attributes random_window(Case& test, int64_t groups) {
  const Window window{{test.pick(1, 2), test.pick(1, 2)},
                      {test.pick({1, 1, 2}), 1},
                      {test.pick(0, 2), test.pick(0, 1)},
                      {test.pick(0, 1), test.pick(0, 2)}};
  return attributes_of(window).with("groups", groups);
}

TEST(Precision, ConvolutionsAreExact) {
  for (int seed = 0; seed < 150; ++seed) {
    Case test(seed);
    const int64_t groups = test.pick({1, 1, 2, 3});
    const int64_t inputs = test.pick({1, 3, 4, 7, 18});
    const Value x = test.scrambled_input({test.pick(1, 2), groups * inputs, test.pick(5, 9), test.pick(3, 12)});
    const Sizes shape{groups * test.pick({1, 4, 17, 70}), inputs, test.pick(1, 3), test.pick(1, 3)};
    const Value y = quantized(test, Op::Conv, seed % 3, x, shape, random_window(test, groups));
    test.expect_match({test.with_epilogue(y, 1)}, 0);
  }
}

TEST(Precision, WinogradTakesNarrowWeights) {
  for (int form : {0, 1}) {
    Case test(form);
    const Attributes window = attributes_of({{1, 1}, {1, 1}, {1, 1}, {1, 1}}).with("groups", int64_t{1});
    const Value y = quantized(test, Op::Conv, form, test.scrambled_input({1, 32, 24, 24}), {48, 32, 3, 3}, window);
    EXPECT_TRUE(any_has(test.expect_match({y}, 1e-5, true), "winograd"));
  }
}

TEST(Precision, AnIntegerLayerKeepsANaN) {
  for (int64_t place = 0; place < 37; ++place) {
    Case test(static_cast<int>(place));
    const Tensor x = test.whole_numbers({1, 37});
    x.data<float>()[place] = NAN;
    test.graph.outputs = {clamp(quantized(test, Op::MatMul, 2, test.input(x), {20, 37}), 0, 6).id()};
    for (const kernels::Microkernels& set : all_instruction_sets()) {
      const engine::Engine engine({{{"forward", test.graph, {"x"}, {"y"}}}},
                                  engine::cpu::make_backend({{&set, ThreadPool(1)}}));
      for (const float value : elements_of<float>(engine.run(0, {&x, 1}, {})[0]))
        ASSERT_TRUE(std::isnan(value)) << set.name;
    }
  }
}

TEST(Precision, BFloat16ProductsAreExactOnSmallWholeNumbers) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 120; ++seed) {
    Case test(seed);
    test.products = Format::BFloat16;
    const int64_t depth = test.pick({17, 64, 131, 1101});
    const Value x = test.scrambled_input({test.pick(1, 2), test.pick({2, 7, 70}), depth});
    const Value product = matmul(x, test.weights({depth, test.pick({3, 33, 149})}));
    const Value image = test.scrambled_input({2, test.pick({3, 7, 16}), 7, 9});
    const Attributes window = random_window(test, 1);
    const Value weights = test.weights({test.pick({5, 70}), image.size(1).constant(), 3, 3});
    const Value y = test.graph.add(Op::Conv, {image, weights}, window);
    const Value dy = test.scrambled_input(evaluate(y.shape(), {}));
    kernels.merge(
        test.expect_match({test.with_epilogue(product, 2), y,
                           test.graph.add(Op::ConvWeightGrad, {image, dy}, window.with("kernel", Shape{3, 3})),
                           test.graph.add(Op::ConvTranspose, {dy, weights}, window.with("size", Shape{7, 9}))},
                          0));
  }
  EXPECT_TRUE(any_has(kernels, "conv_bf16_gemm"));
}

TEST(Precision, BFloat16RoundsAsPyTorchDoes) {
  const std::vector<float> values{1.00390625F, 1.01171875F, -1.0039064F, 3.4e38F, 1e-40F, INFINITY, NAN, -0.0F, 7};
  const Tensor expected = tensor_of(DType::BFloat16, {std::ssize(values)}, values);
  for (const kernels::Microkernels& set : all_instruction_sets()) {
    const kernels::MatrixKernel& kernel = set.matrix_kernels[set.matrix_kernel_count - 1];
    if (kernel.input != Format::BFloat16) continue;
    const Tensor got = Tensor::zeros(DType::BFloat16, {std::ssize(values) + 1});
    kernel.pack_input({{values.data(), 0}, 1, std::ssize(values), {got.bytes(), 0}});
    EXPECT_EQ(relative_error(Tensor::borrow(DType::BFloat16, expected.shape(), got.bytes()), expected), 0) << set.name;
  }
}

// Each kernel is made the fastest of its table in turn.
TEST(Precision, EveryMatrixKernelIsExact) {
  std::set<std::pair<Format, Format>> tried;
  for (const kernels::Microkernels& set : all_instruction_sets()) {
    for (int index = 0; index < set.matrix_kernel_count; ++index) {
      kernels::Microkernels table = set;
      kernels::MatrixKernel& kernel = table.matrix_kernels[index];
      kernel.rate *= 1e6;
      kernel.name = "chosen_";
      tried.emplace(kernel.input, kernel.weights);
      for (int seed = 0; seed < 6; ++seed) {
        Case test(seed);
        test.sets = {&table, 1};
        const bool takes_integers = info(kernel.input).is_integer();
        if (!takes_integers) test.products = kernel.input;
        const Value x = test.scrambled_input({test.pick({37, 50}), test.pick({61, 64, 250})});
        const Value y =
            quantized(test, Op::MatMul, takes_integers ? 2 : 0, x, {test.pick({65, 149}), x.size(1).constant()});
        EXPECT_TRUE(any_has(test.expect_match({test.with_epilogue(y, 1)}, 0), "chosen_")) << set.name << ", " << index;
      }
    }
  }
#if defined(KILN_TEST_WIDE_VECTORS)
  EXPECT_EQ(tried.size(), 5);
#endif
}

TEST(Precision, EveryFormatTakesScalesByGroup) {
  for (int seed = 0; seed < 96; ++seed) {
    Case test(seed);
    const FormatInfo format = kFormats[seed % kFormatCount];
    const int64_t groups = test.pick({1, 2, 9});
    const int64_t depth = groups * test.pick({16, 32, 96});
    const int64_t outputs = test.pick({2, 18, 70});
    const bool is_transposed = test.coin();
    const auto ordered = [&](int64_t along_depth) {
      return is_transposed ? Sizes{outputs, along_depth} : Sizes{along_depth, outputs};
    };
    const Value scales = constant(
        test.graph, powers_of_two(test, ordered(groups), {-1, 0}, test.coin() ? DType::Float32 : DType::BFloat16));
    std::optional<Value> zeros;
    if (test.coin()) zeros = constant(test.graph, test.whole_numbers(ordered(groups), DType::Int8));
    const Value weights = dequantize(numbers_of(test, format.format, ordered(depth)), format.format, scales, zeros);
    const Value y =
        matmul(test.scrambled_input({test.pick({1, 1, 5, 70}), depth}), is_transposed ? transpose(weights) : weights);
    const std::set<std::string> kernels = test.expect_match({test.with_epilogue(y, 1)}, format.bits == 16 ? 1e-6 : 0);
    EXPECT_EQ(any_has(kernels, message("_{}_weights", format.name)) || format.bits == 32, format.holds_weights)
        << format.name;
  }
}

TEST(Precision, OnePackingServesARowManyRowsAndALookup) {
  for (const FormatInfo& format : kFormats) {
    if (!format.holds_weights) continue;
    Case test(format.bits);
    Value table = numbers_of(test, format.format, {77, 64});
    if (format.is_integer()) {
      table = dequantize(table, format.format,
                         constant(test.graph, powers_of_two(test, {77, format.group_size > 0 ? 2 : 1}, {-1, 0})));
    } else if (format.format != Format::Float32) {
      table = dequantize(table, format.format);
    }
    const Value rows = take(table, test.input(tensor_of<int64_t>(DType::Int64, {3}, {76, 0, 17})), 0);
    const auto product = [&](int64_t count) { return matmul(test.scrambled_input({count, 64}), transpose(table)); };
    const std::set<std::string> kernels = test.expect_match({rows, product(1), product(9)}, 0);
    EXPECT_TRUE(kernels.contains("gather_packed") && any_has(kernels, "gemv") && any_has(kernels, "gemm"))
        << format.name;
  }
}

// One channel is a thousand times the others, and its weights are as much smaller.
TEST(Precision, CalibrationSharesAnOutlierWithTheWeights) {
  Case test(0);
  const Tensor x = test.reals({50, 64});
  const Tensor weights = test.reals({32, 64});
  for (int64_t row = 0; row < 50; ++row) x.data<float>()[row * 64 + 5] *= 1000;
  for (int64_t row = 0; row < 32; ++row) weights.data<float>()[row * 64 + 5] /= 1000;
  test.graph.outputs = {matmul(test.input(x), transpose(constant(test.graph, weights))).id()};
  std::map<std::string, Tensor> no_state;
  const auto run = [&](const Graph& graph) { return reference::run(graph, {}, {&x, 1}, no_state); };
  const RangeProbe probe = probe_ranges(test.graph);
  const std::vector<Tensor> rows = run(probe.graph);
  Module module{{{"forward", test.graph}}};
  const auto row = [&](size_t which) { return elements_of<float>(rows[which]); };
  ASSERT_EQ(quantize(module, Format::Int8, {{probe.keys.at(0), {row(0), row(1), row(2), row(3)}}}), 1);
  const double error = relative_error(run(module.methods[0].graph)[0], run(test.graph)[0]);
  EXPECT_GT(error, 0);
  EXPECT_LT(error, 0.03);
}

}  // namespace
}  // namespace kiln::testing
