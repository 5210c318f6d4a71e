#include <cmath>
#include <tuple>

#include "harness.h"

namespace kiln::testing {
namespace {

TEST(MatMul, Float64AndIntegersHaveAKernel) {
  for (int seed = 0; seed < 40; ++seed) {
    Case test(seed);
    const DType dtype = std::array{DType::Float64, DType::Int64, DType::Float64, DType::Int8}[seed % 4];
    const int64_t depth = test.pick({0, 1, 19, 300});
    const Value a = test.input(test.whole_numbers({test.pick({1, 3}), test.pick({1, 7, 70}), depth}, dtype));
    const Value b = test.input(test.whole_numbers({test.pick({1, 9, 130}), depth}, dtype));
    EXPECT_TRUE(any_has(test.expect_match({matmul(a, transpose(b)), matmul(a, transpose(a))}, 0), "64_gemm"));
  }
}

TEST(MatMul, IsExactAroundEveryTile) {
  for (int seed = 0; seed < 300; ++seed) {
    Case test(seed);
    const int64_t depth = test.pick({0, 1, 2, 7, 31, 64, 131, 530, 1100});
    Sizes a{test.pick({1, 1, 2, 5, 6, 7, 8, 9, 13, 23, 53}), depth};
    Sizes b{depth, test.pick({1, 3, 4, 8, 15, 16, 17, 33, 48, 63, 64, 65, 149, 211})};
    for (int64_t extra = depth > 200 ? 0 : test.pick(0, 2); extra > 0; --extra) {
      const int64_t size = test.pick(1, 3);
      a.insert(a.begin(), test.coin() ? size : 1);
      b.insert(b.begin(), test.coin() ? size : 1);
    }
    const Value left = test.scrambled_input(a);
    const Value product = matmul(left, test.weights(b));
    test.expect_match({test.with_epilogue(product, product.rank() - 1)}, 0);
  }
}

TEST(MatMul, IsExactWhenTallOrDeep) {
  const std::vector<Sizes> sizes{{1700, 40, 70}, {9, 9000, 20}, {30, 5000, 64}, {600, 600, 200}};
  for (int seed = 0; seed < 16; ++seed) {
    Case test(seed);
    const Sizes& size = sizes[seed % sizes.size()];
    const Value left = test.scrambled_input({size[0], size[1]});
    test.expect_match({test.with_epilogue(matmul(left, test.weights({size[1], size[2]})), 1)}, 0);
  }
}

TEST(MatMul, AppliesEachActivation) {
  for (Op op : {Op::Sigmoid, Op::Silu, Op::Gelu, Op::GeluTanh, Op::HardSwish}) {
    for (int64_t rows : {1, 11}) {
      Case test(static_cast<int>(op));
      const Value x = test.input(test.reals({rows, 600}, 0.2));
      EXPECT_EQ(test.expect_match({unary(op, matmul(x, test.weights({600, 37})))}, 3e-6).count("fused_loop"), 0);
    }
  }
}

TEST(MatMul, SkipsAZeroInputOnlyWhenTheWeightsAreFinite) {
  for (float odd : {NAN, INFINITY}) {
    Case test(0);
    const Tensor weights = test.whole_numbers({40, 21});
    weights.data<float>()[100] = odd;
    test.expect_match({matmul(test.input(Tensor::zeros(DType::Float32, {1, 40})), constant(test.graph, weights))}, 0);
  }
}

// Several chunks of the depth, blocks of rows and groups of panels, with runs of zero rows across their edges.
TEST(MatMul, AStreamedTransposedProductIsExact) {
  const std::vector<Sizes> sizes{{230, 790, 45}, {21, 1543, 131}, {60, 77, 430}, {9, 811, 64}};
  for (int seed = 0; seed < 12; ++seed) {
    Case test(seed);
    test.least_parts = 0;
    const Sizes& size = sizes[seed % sizes.size()];
    const auto [rows, depth, columns] = std::tuple(size[0], size[1], size[2]);
    const Tensor gradient = test.whole_numbers({rows, depth});
    for (int64_t row = test.pick(0, 3); row < rows; row += test.pick(1, 30)) {
      const int64_t zeros = std::min(test.pick({1, 8, 70}), rows - row);
      std::fill_n(gradient.data<float>() + row * depth, zeros * depth, 0.0F);
      row += zeros;
      if (test.coin()) gradient.data<float>()[row * depth - 1] = 1;
    }
    const Tensor stored = test.whole_numbers({depth, columns});
    if (seed % 3 == 2) stored.data<float>()[stored.size() - 1] = INFINITY;
    const Value weights = constant(test.graph, stored);
    const Value forward = matmul(test.input(test.whole_numbers({2, columns})), transpose(weights));
    const Value backward = test.with_epilogue(matmul(test.input(gradient), weights), 1);
    EXPECT_TRUE(any_has(test.expect_match({forward, backward}, 0), "transposed_gemm"));
  }
}

TEST(MatMul, AnOuterProductSkipsRowsOnlyWhereThatChangesNothing) {
  for (float last : {1.0F, INFINITY}) {
    Case test(0);
    const Tensor row = test.whole_numbers({1, 300});
    row.data<float>()[299] = last;
    test.state["w"].value = test.whole_numbers({40, 300});
    const Value weights = test.graph.read_state("w", {DType::Float32, {40, 300}});
    const Value column = maximum(test.input(test.whole_numbers({40, 1})), 0);
    const Value rate = test.input(Tensor::zeros(DType::Float32, {})) + 2;
    const Value gradient = matmul(column, test.input(row));
    const Value updated = gradient * rate + weights;
    test.graph.state_writes["w"] = updated.id();
    EXPECT_TRUE(test.expect_match({updated}, 0).contains("outer_product"));
  }
}

TEST(MatMul, KeepsANaNInEveryLane) {
  for (int64_t place = 0; place < 70; ++place) {
    Case test(static_cast<int>(place));
    const Tensor x = test.whole_numbers({place % 2 + 1, 70});
    const Tensor weights = test.whole_numbers({70, 70});
    (place % 3 == 0 ? x : weights).data<float>()[place] = NAN;
    test.expect_match({clamp(matmul(test.input(x), constant(test.graph, weights)), 0, 6)}, 0);
  }
}

}  // namespace
}  // namespace kiln::testing
