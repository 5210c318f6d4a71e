#include <cmath>

#include "core/elements.h"
#include "ir/quantized.h"
#include "kernels/runtime/self_check.h"
#include "narrow_layers.h"

namespace kiln::testing {
namespace {

// Calls `body(table, kernel)` with each kernel made the fastest of its table in turn.
template <class Body>
void each_kernel(const Body& body) {
  for (const kernels::Microkernels& set : all_instruction_sets()) {
    for (int index = 0; index < set.matrix_kernel_count; ++index) {
      kernels::Microkernels table = set;
      for (int other = 0; other < set.matrix_kernel_count; ++other)
        table.matrix_kernels[other].rate *= other == index ? 1 : 1e-6;
      table.matrix_kernels[index].name = "chosen_";
      SCOPED_TRACE(message("{} of {}", set.matrix_kernels[index].name, set.name));
      body(table, table.matrix_kernels[index]);
    }
  }
}

TEST(MatrixKernels, AreExactOnProductsAndConvolutions) {
  std::set<std::tuple<Format, int, int>> tried;
  each_kernel([&](const kernels::Microkernels& table, const kernels::MatrixKernel& kernel) {
    tried.emplace(kernel.input, kernel.parts, kernel.step_words);
    std::set<std::string> ran;
    for (int seed = 0; seed < 16; ++seed) {
      Case test(seed);
      test.sets = {&table, 1};
      test.least_parts = kernel.parts;
      const int form = info(kernel.input).is_integer() ? 2 : seed % 2;
      if (form < 2) test.products = kernel.input;
      const Value x =
          test.scrambled_input({test.pick({2, 15, 37, 50}), test.pick({3, 61, 64, 250, form == 2 ? 136 : 1701})});
      const Value y = quantized(test, Op::MatMul, form, x, {test.pick({9, 65, 149}), x.size(1).constant()});
      const Value image =
          test.scrambled_input({test.pick(1, 2), test.pick({3, 8, 22}), test.pick(5, 9), test.pick({3, 7, 14, 40})});
      const Value z =
          quantized(test, Op::Conv, form, image, {test.pick({17, 40}), image.size(1).constant(), 3, test.pick(1, 2)},
                    random_window(test, 1));
      ran.merge(test.expect_match({test.with_epilogue(y, 1), test.with_epilogue(z, 1)}, 0));
    }
    EXPECT_TRUE(any_has(ran, "chosen_"));
  });
#if defined(KILN_TEST_WIDE_VECTORS)
  EXPECT_EQ(tried.size(), 9);
#endif
}

TEST(MatrixKernels, PassTheirSelfCheckUnlessBroken) {
  for (kernels::Microkernels table : all_instruction_sets()) {
    EXPECT_TRUE(kernels::kernels_agree(table)) << table.name;
    if (table.matrix_kernel_count == 1) continue;
    table.matrix_kernels[1].multiply = [](const kernels::PanelProduct&) {};
    EXPECT_FALSE(kernels::kernels_agree(table)) << table.name;
  }
}

TEST(MatrixKernels, SplitProductsKeepTheirAccuracyAndExtremes) {
  each_kernel([&](const kernels::Microkernels& table, const kernels::MatrixKernel& kernel) {
    if (kernel.parts == 1) return;
    for (const float extreme : {1.0F, INFINITY, NAN, 3e38F, 1e-38F, 1e-42F}) {
      for (const bool is_in_weights : {false, true}) {
        Case test(0);
        test.sets = {&table, 1};
        test.least_parts = kernel.parts;
        const Tensor x = test.reals({33, 401}, 0.9);
        const Tensor weights = test.reals({401, 50}, 0.9);
        const Tensor& changed = is_in_weights ? weights : x;
        changed.data<float>()[700] = extreme;
        for (int64_t i = 0; extreme < 1 && i < changed.size(); ++i) changed.data<float>()[i] *= extreme;
        const double tolerance = extreme < 1e-40F ? 1e-2 : (kernel.parts == 3 ? 1e-6 : 3e-5);
        EXPECT_TRUE(
            any_has(test.expect_match({matmul(test.input(x), constant(test.graph, weights))}, tolerance), "chosen_"));
      }
    }
  });
}

TEST(MatrixKernels, AnExactProductIsNeverSplitInTwo) {
  each_kernel([&](const kernels::Microkernels& table, const kernels::MatrixKernel& kernel) {
    if (kernel.parts != 2) return;
    Case test(0);
    test.sets = {&table, 1};
    test.least_parts = 2;
    const std::vector operands{test.input(test.reals({33, 401})), constant(test.graph, test.reals({401, 50}))};
    EXPECT_FALSE(
        any_has(test.expect_match({test.graph.add(Op::MatMul, operands, {{"exact", flag(true)}})}, 1e-6), "chosen_"));
  });
}

TEST(MatrixKernels, BFloat16RunsAttentionAndItsGradients) {
  each_kernel([&](const kernels::Microkernels& table, const kernels::MatrixKernel& kernel) {
    if (kernel.input != Format::BFloat16) return;
    for (int seed = 0; seed < 8; ++seed) {
      Case test(seed);
      test.sets = {&table, 1};
      test.products = Format::BFloat16;
      const int64_t queries = test.pick({5, 37, 101});
      const int64_t keys = seed == 0 ? 801 : test.pick({7, 64, 99});
      const int64_t depth = test.pick({17, 64});
      const auto operand = [&](int64_t rows) { return test.input(test.reals({2, rows, depth}, 1)); };
      std::vector<Value> operands{operand(queries), operand(keys), operand(keys)};
      const Attributes attributes{{"scale", 0.3}, {"causal", flag(seed % 2 == 1)}};
      std::vector outputs{test.graph.add(Op::Attention, operands, attributes)};
      operands.push_back(operand(queries));
      for (int64_t of = 0; of < 3; ++of)
        outputs.push_back(test.graph.add(Op::AttentionGrad, operands, attributes.with("of", of)));
      EXPECT_TRUE(any_has(test.expect_match(outputs, 2e-2), "chosen_attention_gradient"));
    }
  });
}

TEST(MatrixKernels, BFloat16ProductsAreExactOnSmallWholeNumbers) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 60; ++seed) {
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

}  // namespace
}  // namespace kiln::testing
