#include <cmath>

#include "core/elements.h"
#include "engine/cpu/backend.h"
#include "engine/engine.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "ir/windows.h"
#include "narrow_layers.h"
#include "passes/quantize.h"
#include "reference/interpreter.h"

namespace kiln::testing {
namespace {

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
  for (const char* name : {"int8_gemm", "int16_gemm", "_int8_weights", "_bf16_weights", "gemv_int8", "gemv_bf16"})
    EXPECT_TRUE(any_has(kernels, name)) << name;
  EXPECT_FALSE(kernels.contains("reference"));
}

TEST(Precision, DeepAndWideProductsMatch) {
  for (int seed = 0; seed < 12; ++seed) {
    Case test(seed);
    const Sizes size = seed % 2 == 0 ? Sizes{9, 7001, 20} : Sizes{1, 40, 9001};
    const Value x = test.scrambled_input({size[0], size[1]});
    test.expect_match({quantized(test, Op::MatMul, seed % 3, x, {size[2], size[1]})}, 1e-6);
  }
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
    const Attributes window = square_window(1, 1);
    const Value y = quantized(test, Op::Conv, form, test.scrambled_input({1, 32, 24, 24}), {48, 32, 3, 3}, window);
    EXPECT_TRUE(any_has(test.expect_match({y}, 1e-5, true), "winograd"));
  }
}

TEST(Precision, IntegerWinogradIsExact) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 12; ++seed) {
    Case test(seed);
    const int64_t inputs = test.pick({20, 32, 68});
    const Value x = test.scrambled_input({test.pick(1, 2), inputs, test.pick({7, 12, 23}), test.pick({8, 14, 50})});
    const int64_t pad = test.pick(0, 1);
    const Attributes window = attributes_of({{1, 1}, {1, 1}, {pad, 1}, {1, pad}}).with("groups", int64_t{1});
    const Value y = quantized(test, Op::Conv, 2, x, {test.pick({33, 48}), inputs, 3, 3}, window);
    kernels.merge(test.expect_match({test.with_epilogue(y, 1)}, 0));
  }
  EXPECT_TRUE(any_has(kernels, "int16_winograd"));
}

// With 112 channels the largest sum is just within what the transforms hold, and with 120 it is past that.
TEST(Precision, IntegerWinogradLeavesSumsThatItCannotHold) {
  for (const int64_t inputs : {112, 120}) {
    Case test(0);
    const auto all = [](DType dtype, const Sizes& shape, double value) {
      return tensor_of(dtype, shape, std::vector(element_count(shape), value));
    };
    const auto [x, scales] =
        rounded_to_bytes(test.input(all(DType::Float32, {1, inputs, 16, 16}, 255)), all(DType::Float32, {inputs}, 1), 1,
                         0, all(DType::Float32, {32, 1, 1, 1}, 1));
    const Value weights =
        dequantize(constant(test.graph, all(DType::Int8, {32, inputs, 3, 3}, -128)), Format::Int8, scales);
    const Attributes window = square_window(1, 1);
    EXPECT_EQ(any_has(test.expect_match({test.graph.add(Op::Conv, {x, weights}, window)}, 1e-6), "int16_winograd"),
              inputs == 112);
  }
}

// Zero but for the NaNs, which the reference's own bytes lose.
Value nans_of(Value x) { return where(not_equal(x, x), x, 0); }

Value nans_through(Value x, const Sizes& shape, const Attributes& window) {
  return x.graph().add(Op::Conv, {nans_of(x), full(x.graph(), {DType::Float32, to_shape(shape)}, 1)}, window);
}

TEST(Precision, ANaNReachesOnlyTheResultsThatReadIt) {
  for (int seed = 0; seed < 40; ++seed) {
    Case test(seed);
    const int64_t groups = test.pick({1, 1, 2});
    const Tensor image = test.whole_numbers({2, groups * 36, 6, 9});
    const Tensor rows = test.whole_numbers({test.pick({1, 9}), test.pick({37, 64})});
    for (const Tensor& x : {image, rows}) x.data<float>()[test.pick(0, x.size() - 1)] = test.coin() ? NAN : INFINITY;
    const Value x = test.input(image);
    const Value a = test.input(rows);
    const Attributes window = random_window(test, groups);
    const Value y = clamp(quantized(test, Op::Conv, 2, x, {groups * 20, 36, 3, 3}, window), 0, 6);
    const Value z = clamp(quantized(test, Op::MatMul, 2, a, {20, rows.shape()[1]}), 0, 6);
    test.oracles = {y + nans_through(x, {groups * 20, 36, 3, 3}, window), z + sum(nans_of(a), {1})};
    test.expect_match({y, z}, 0);
  }
}

// Each group of the input reaches 127, so that rounding it loses nothing.
Tensor full_groups(Case& test, const Sizes& shape) {
  const Tensor x = test.whole_numbers(shape);
  for (int64_t i = 0; i < x.size(); ++i) {
    const auto factor = static_cast<float>(1 << i / shape.back() % 3);
    x.data<float>()[i] =
        factor * static_cast<float>(i % shape.back() % 16 == 0 ? test.pick({-127, 127}) : test.pick(-127, 127));
  }
  return x;
}

TEST(Precision, DynamicProductsMatch) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 80; ++seed) {
    Case test(seed);
    const Format format = seed % 2 == 0 ? Format::Int8 : Format::Int4;
    const int64_t groups = format == Format::Int4 || test.coin() ? test.pick({1, 2, 9}) : 0;
    const int64_t depth = groups > 0 ? groups * test.pick({32, 64, 128}) : test.pick({50, 64, 131, 700});
    const int64_t outputs = test.pick({18, 70, 149});
    const Tensor x = full_groups(test, {test.pick({1, 2, 3, 5, 7, 43}), depth});
    if (seed % 5 == 0) x.data<float>()[test.pick(0, x.size() - 1)] = NAN;
    const Value scales = constant(test.graph, powers_of_two(test, {outputs, std::max<int64_t>(groups, 1)}, {-1, 0},
                                                            test.coin() ? DType::Float32 : DType::BFloat16));
    const Value weights = dequantize(numbers_of(test, format, {outputs, depth}), format, scales);
    const Value y = test.graph.add(Op::MatMul, {test.input(x), transpose(weights)}, with_products({}, Format::Int8));
    kernels.merge(test.expect_match({test.with_epilogue(y, 1) * 1e-3, y}, 1e-6));
  }
  EXPECT_TRUE(kernels.contains("dynamic_int8_gemm") && kernels.contains("dynamic_int4_gemm"));
}

TEST(Precision, ABackwardProductReadsTheForwardPacking) {
  for (int seed = 0; seed < 15; ++seed) {
    Case test(seed);
    const Format format =
        std::array{Format::Float32, Format::BFloat16, Format::Float16, Format::Int8, Format::Int4}[seed % 5];
    const int64_t inputs = info(format).group_size > 0 ? 64 : test.pick({45, 64});
    const int64_t outputs = test.pick({768, 811, 1600});
    Value weights = numbers_of(test, format, {outputs, inputs});
    std::optional<Value> scales;
    if (info(format).is_integer())
      scales = constant(test.graph, powers_of_two(test, {outputs, info(format).group_size > 0 ? 2 : 1}, {-1, 0}));
    if (format != Format::Float32) weights = dequantize(weights, format, scales);
    const Value y = matmul(test.input(full_groups(test, {7, inputs})), transpose(weights));
    const Value back = matmul(test.input(full_groups(test, {2, test.pick({1, 9}), outputs})), weights);
    EXPECT_TRUE(any_has(test.expect_match({y, test.with_epilogue(back, 2) * 1e-3}, 1e-5), "transposed_"))
        << info(format).name;
  }
}

TEST(Precision, ADynamicConvolutionScalesEachPixel) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 20; ++seed) {
    Case test(seed);
    const int64_t inputs = test.pick({64, 72, 132});
    const Tensor x = full_groups(test, {2, 7, 9, inputs});
    if (seed % 4 == 0) x.data<float>()[test.pick(0, x.size() - 1)] = NAN;
    const Attributes window = with_products(random_window(test, 1), Format::Int8);
    const Value y =
        quantized(test, Op::Conv, 1, permute(test.input(x), {0, 3, 1, 2}), {70, inputs, test.pick(1, 3), 3}, window);
    kernels.merge(test.expect_match({y}, 1e-6));
  }
  EXPECT_TRUE(kernels.contains("conv_dynamic_int8_gemm"));
}

// Every product's input is a whole number that a byte holds.
TEST(Precision, FusedBlocksTakeEveryForm) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 36; ++seed) {
    Case test(seed);
    const int form = seed % 3;
    const auto window = [&](int64_t pad, int64_t groups) {
      const Attributes plain = square_window(1, pad, groups);
      return with_products(plain, form == 0 ? Format::BFloat16 : (form == 1 ? Format::Int8 : Format::Float32));
    };
    const int64_t inputs = test.pick({18, 64});
    const int64_t wide = test.pick({70, 128});
    const Tensor image = test.whole_numbers({1, inputs, 28, 30});
    if (seed % 4 == 0) image.data<float>()[test.pick(0, image.size() - 1)] = NAN;
    const Value input = test.input(image);
    Value x = clamp(quantized(test, Op::Conv, form, input, {wide, inputs, 1, 1}, window(0, 1)), 0, 2);
    x = clamp(test.graph.add(Op::Conv, {x, constant(test.graph, test.whole_numbers({wide, 1, 3, 3}))}, window(1, wide)),
              0, 6);
    const Value y = quantized(test, Op::Conv, form, x, {24, wide, 1, 1}, window(0, 1));
    test.oracles = {y + nans_through(input, {1, inputs, 3, 3}, window(1, 1))};
    kernels.merge(test.expect_match({y}, form == 1 ? 0.2 : 0));
  }
  for (const char* name : {"int8_block", "bf16_block", "dynamic_int8_block"})
    EXPECT_TRUE(any_has(kernels, name)) << name;
}

TEST(Precision, ExpertsRunInEveryFormat) {
  for (int seed = 0; seed < 60; ++seed) {
    Case test(seed);
    const Format format =
        std::array{Format::Float32, Format::BFloat16, Format::Float16, Format::Int8, Format::Int4}[seed % 5];
    const FormatInfo row = info(format);
    const int64_t rows = test.pick({1, 2, 13, seed < 10 ? 450 : 30});
    const int64_t depth = row.is_integer() ? test.pick({64, 96}) : test.pick({17, 64});
    const int64_t outputs = test.pick({5, 70});
    const bool is_transposed = row.is_integer() || test.coin();
    Value stack = numbers_of(test, format, is_transposed ? Sizes{3 * outputs, depth} : Sizes{3 * depth, outputs});
    stack = constant(test.graph, stack.attributes().tensor("value").reshaped(
                                     {3, stack.size(0).constant() / 3, stack.size(1).constant()}));
    std::optional<Value> scales;
    if (row.is_integer())
      scales = constant(test.graph, powers_of_two(test, {3, outputs, row.group_size > 0 ? depth / 32 : 1}, {-1, 0}));
    if (format != Format::Float32) stack = dequantize(stack, format, scales);
    Sizes choices(rows);
    for (int64_t& choice : choices) choice = test.pick(0, 2);
    const Value chosen = take(stack, test.input(tensor_of(DType::Int64, {rows}, choices)), 0);
    const Value y = test.graph.add(
        Op::MatMul, {test.input(full_groups(test, {rows, 1, depth})), is_transposed ? transpose(chosen) : chosen},
        with_products({}, row.activations));
    const std::set<std::string> kernels = test.expect_match({test.with_epilogue(y, 2) * 1e-3, y}, 1e-6);
    EXPECT_TRUE(any_has(kernels, "experts_") && !kernels.contains("gather")) << row.name;
  }
}

TEST(Precision, AGateJoinsTheInputsFactors) {
  Case test(0);
  const Value gate = test.input(powers_of_two(test, {1, 32, 1, 1}, {-1, 0, 1}));
  const Attributes window = square_window(1, 0);
  const Value y = quantized(test, Op::Conv, 2, gate * test.scrambled_input({1, 32, 5, 7}), {40, 32, 1, 1}, window);
  test.expect_match({y}, 0);
}

TEST(Precision, NoPairOfQuantizedWeightsSaturates) {
  Case test(0);
  const Attributes window = square_window(1, 0);
  test.graph.outputs = {
      test.graph
          .add(Op::Conv, {test.scrambled_input({1, 33, 5, 5}), constant(test.graph, test.reals({40, 33, 3, 3}))},
               window)
          .id(),
      matmul(test.scrambled_input({3, 300}), constant(test.graph, test.reals({300, 50}))).id()};
  Module module{{{"forward", test.graph}}};
  ASSERT_EQ(quantize(module, Format::Int8), 2);
  int checked = 0;
  for (const Node& node : module.methods[0].graph.nodes()) {
    if (node.op != Op::Constant || node.type.dtype != DType::Int8) continue;
    const int64_t largest = engine::facts_of(node.attributes.tensor("value"), false).pair_sum;
    EXPECT_TRUE(largest > 120 && largest <= kernels::kMaxPairSum) << largest;
    ++checked;
  }
  EXPECT_EQ(checked, 2);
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
  ASSERT_EQ(quantize(module, Format::Int8, {0, {{probe.layers.at(0), {row(0), row(1), row(2), row(3), row(4)[0]}}}}),
            1);
  EXPECT_EQ(std::ranges::count(module.methods[0].graph.nodes(), Op::Quantize, &Node::op), 1);
  const double error = relative_error(run(module.methods[0].graph)[0], run(test.graph)[0]);
  EXPECT_GT(error, 0);
  EXPECT_LT(error, 0.03);
}

}  // namespace
}  // namespace kiln::testing
