#include <cmath>

#include "core/elements.h"
#include "harness.h"
#include "ir/rewrite.h"
#include "ir/windows.h"
#include "passes/quantize.h"
#include "reference/interpreter.h"

namespace kiln::testing {
namespace {

bool any_has(const std::set<std::string>& kernels, const std::string& part) {
  return std::ranges::any_of(kernels, [&](const std::string& name) { return name.find(part) != std::string::npos; });
}

// They reach both ends of their range, where a product that saturates would show.
Value int8_weights(Case& test, const Sizes& shape) {
  Sizes values(element_count(shape));
  for (int64_t& value : values) value = test.coin() ? test.pick({-128, 127}) : test.pick(-128, 127);
  return constant(test.graph, tensor_of(DType::Int8, shape, values));
}

Value powers_of_two(Case& test, int64_t count, const Sizes& exponents) {
  std::vector<double> values(count);
  for (double& value : values) value = std::ldexp(1.0, static_cast<int>(test.pick(exponents)));
  return constant(test.graph, tensor_of(DType::Float32, {count}, values));
}

// Form 0 has bfloat16 weights, 1 has int8 ones, and 2 rounds its input too.
Value quantized(Case& test, Op op, int form, Value x, const Sizes& shape, Attributes attributes = {}) {
  const bool is_conv = op == Op::QuantizedConv;
  const Value weights =
      form == 0 ? constant(test.graph, test.whole_numbers(shape, DType::BFloat16)) : int8_weights(test, shape);
  std::vector<Value> operands{x, is_conv ? weights : transpose(weights)};
  if (form > 0) operands.push_back(powers_of_two(test, shape[0], {-3, -2}));
  if (form == 2) {
    operands.push_back(powers_of_two(test, x.size(is_conv ? 1 : -1).constant(), {-1, 3, 5, 7}));
    attributes = attributes.with("least", test.pick({0, -1, -77, -128, -255}));
  }
  return test.graph.add(op, operands, attributes);
}

TEST(Precision, MatrixProductsAreExact) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 150; ++seed) {
    Case test(seed);
    const int form = seed % 3;
    const int64_t depth = test.pick({1, 3, 17, 64, 131, form == 2 ? 250 : 1100});
    const Value x = test.scrambled_input({test.pick({1, 1, 2}), test.pick({1, 1, 5, 7, 70}), depth});
    const Value y = quantized(test, Op::QuantizedMatMul, form, x, {test.pick({1, 15, 33, 64, 149}), depth});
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
    test.expect_match({quantized(test, Op::QuantizedMatMul, seed % 3, x, {size[2], size[1]})}, 3e-7);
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
    const Value y = quantized(test, Op::QuantizedConv, seed % 3, x, shape, random_window(test, groups));
    test.expect_match({test.with_epilogue(y, 1)}, 0);
  }
}

TEST(Precision, WinogradTakesNarrowWeights) {
  for (int form : {0, 1}) {
    Case test(form);
    const Attributes window = attributes_of({{1, 1}, {1, 1}, {1, 1}, {1, 1}}).with("groups", int64_t{1});
    const Value y =
        quantized(test, Op::QuantizedConv, form, test.scrambled_input({1, 32, 24, 24}), {48, 32, 3, 3}, window);
    EXPECT_TRUE(any_has(test.expect_match({y}, 1e-5, true), "winograd"));
  }
}

TEST(Precision, AnIntegerLayerKeepsANaN) {
  for (int64_t place = 0; place < 37; ++place) {
    Case test(static_cast<int>(place));
    const Tensor x = test.whole_numbers({1, 37});
    x.data<float>()[place] = NAN;
    test.expect_match({clamp(quantized(test, Op::QuantizedMatMul, 2, test.input(x), {20, 37}), 0, 6)}, 0);
  }
}

TEST(Precision, BFloat16ProductsAreExactOnSmallWholeNumbers) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 120; ++seed) {
    Case test(seed);
    test.bf16_products = true;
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
    const Tensor got = Tensor::zeros(DType::BFloat16, {std::ssize(values) + 1});
    set.encode_rows({{values.data(), 0}, 1, std::ssize(values), {got.data<float>(), 0}, kernels::Element::BFloat16});
    EXPECT_EQ(relative_error(Tensor::borrow(DType::BFloat16, expected.shape(), got.bytes()), expected), 0) << set.name;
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
  ASSERT_EQ(quantize(module, DType::Int8, {{probe.keys.at(0), {row(0), row(1), row(2), row(3)}}}), 1);
  const double error = relative_error(run(module.methods[0].graph)[0], run(test.graph)[0]);
  EXPECT_GT(error, 0);
  EXPECT_LT(error, 0.03);
}

}  // namespace
}  // namespace kiln::testing
