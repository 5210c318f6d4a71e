#include <cmath>

#include "core/elements.h"
#include "narrow_layers.h"

namespace kiln::testing {
namespace {

constexpr DType kHalves[] = {DType::BFloat16, DType::Float16};

// Every number, and those just below, at and just above halfway to the next.
TEST(Halves, VectorsConvertAsScalarsDo) {
  constexpr int64_t kCount = 65535;
  for (const DType dtype : kHalves) {
    const Tensor all = Tensor::empty(dtype, {kCount});
    for (int64_t i = 0; i < kCount; ++i) reinterpret_cast<uint16_t*>(all.bytes())[i] = static_cast<uint16_t>(i);
    const std::vector<float> exact = elements_of<float>(all);
    std::vector<float> values{65519.9F, 65520, 1e30F, 3.4e38F};
    for (int64_t i = 0; i + 1 < kCount; ++i) {
      const auto middle = static_cast<float>((double{exact[i]} + exact[i + 1]) / 2);
      values.insert(values.end(), {exact[i], std::nextafter(middle, 0.0F), middle, std::nextafter(middle, 2 * middle)});
    }
    const std::vector<float> expected = elements_of<float>(tensor_of(dtype, {std::ssize(values)}, values));
    const auto are_same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    for (const kernels::Microkernels& set : all_instruction_sets()) {
      std::vector<float> wide(kCount);
      set.widen_block({format_of(dtype), {all.bytes(), 0}, 1, kCount, {wide.data(), 0}});
      EXPECT_TRUE(std::ranges::equal(wide, exact, are_same)) << set.name << ", " << name_of(dtype);
      const Tensor narrow = Tensor::empty(dtype, {std::ssize(values)});
      set.narrow_row(format_of(dtype), values.data(), narrow.size(), narrow.bytes());
      EXPECT_TRUE(std::ranges::equal(elements_of<float>(narrow), expected, are_same))
          << set.name << ", " << name_of(dtype);
    }
  }
}

TEST(Halves, ProductsReadWeightsAsTheyLie) {
  std::set<std::string> kernels;
  for (int seed = 0; seed < 120; ++seed) {
    Case test(seed);
    const DType dtype = kHalves[seed % 2];
    const int64_t depth = test.pick({1, 17, 64, 301});
    const int64_t outputs = test.pick({1, 15, 70, 300});
    const Value x = test.input(test.whole_numbers({2, test.pick({1, 7, 70}), depth}, dtype));
    const int64_t step = test.pick({1, 1, 2});
    const Value weights = test.coin()
                              ? test.weights({2, depth, outputs}, dtype)
                              : transpose(slice(test.weights({outputs + 3, step * depth}, dtype), 1, 0, depth, step));
    kernels.merge(test.expect_match(
        {matmul(weights.rank() == 2 && test.coin() ? slice(slice(x, 0, 1, 1), 1, 0, 1) : x, weights)}, 0));
  }
  for (const char* name : {"gemv_fp16", "gemv_bf16", "_fp16_weights", "bf16_gemm"})
    EXPECT_TRUE(any_has(kernels, name)) << name;
  EXPECT_FALSE(kernels.contains("reference"));
}

TEST(Halves, ANormAfterAConvolutionBecomesItsScale) {
  for (const DType dtype : kHalves) {
    Case test(0);
    const Attributes window = square_window(2, 1);
    const Value weights = constant(test.graph, test.whole_numbers({24, 4, 3, 3}, dtype));
    const Value y = test.graph.add(Op::Conv, {test.input(test.whole_numbers({1, 4, 9, 9}, dtype)), weights}, window);
    const auto row = [&] { return constant(test.graph, test.reals({1, 24, 1, 1})); };
    const std::set<std::string> kernels = test.expect_match({widened(y) * row() + row()}, 1e-6);
    EXPECT_TRUE(any_has(kernels, message("{}_weights", format_of(dtype))));
  }
}

TEST(Halves, AreRoundedWhereTheModelCanTell) {
  for (const DType dtype : kHalves) {
    Case test(0);
    const Value x = test.input(test.reals({3, 100}, 200));
    const Value a = convert(x, dtype);
    const Value third = a / 3;
    const std::set<std::string> kernels =
        test.expect_match({x - widened(a), equal(third, convert(widened(a) / 3, dtype)), unary(Op::Floor, third),
                           cast(third, DType::Int32), third},
                          0);
    EXPECT_FALSE(kernels.contains("reference"));
  }
}

TEST(Halves, AttentionReadsOnlyTheVisiblePartOfANarrowCache) {
  for (int seed = 0; seed < 24; ++seed) {
    Case test(seed);
    const DType dtype = seed % 3 == 2 ? DType::Float32 : kHalves[seed % 3];
    const int64_t queries = test.pick({1, 3, 40});
    const int64_t depth = test.pick({19, 32});
    constexpr int64_t kKeys = 200;
    const auto reals = [&](const Sizes& shape) {
      return tensor_of(dtype, shape, elements_of<float>(test.reals(shape, 1)));
    };
    std::vector<Value> operands{test.input(reals({2, 3, queries, depth}))};
    for (const char* name : {"keys", "values"}) {
      test.state[name].value = reals({2, 3, kKeys, depth});
      const Value cache = test.graph.read_state(name, {dtype, {2, 3, kKeys, depth}});
      operands.push_back(update_slice(cache, test.input(reals({2, 3, queries, depth})), 2, 70));
      test.graph.state_writes[name] = operands.back().id();
    }
    std::vector<float> mask(2 * queries * kKeys, -INFINITY);
    for (int64_t row = 0; row < 2 * queries; ++row) {
      const int64_t first = test.pick(0, 40) + row / queries * 50;
      std::fill_n(&mask[row * kKeys + first], test.pick(0, 100), 0.0F);
    }
    operands.push_back(test.input(tensor_of(dtype, {2, 1, queries, kKeys}, mask)));
    const Value y = test.graph.add(Op::Attention, operands, {{"scale", 0.3}});
    const std::set<std::string> kernels = test.expect_match({y}, dtype == DType::Float32 ? 1e-5 : 2e-2);
    EXPECT_TRUE(kernels.contains("cached_attention") && !kernels.contains("copy"));
  }
}

}  // namespace
}  // namespace kiln::testing
