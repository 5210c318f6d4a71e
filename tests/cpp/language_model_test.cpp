#include "harness.h"

namespace kiln::testing {
namespace {

TEST(LanguageModels, RmsNormIsOneKernel) {
  for (int seed = 0; seed < 12; ++seed) {
    Case test(seed);
    const int64_t width = test.pick({3, 16, 75});
    const Value x = test.scrambled_input({2, test.pick(1, 9), width});
    const Value normal = x * rsqrt(mean(x * x, {-1}) + 0.01);
    const std::set<std::string> kernels =
        test.expect_match({seed % 3 == 0 ? normal : test.weights({width}) * normal}, 1e-6);
    EXPECT_TRUE(kernels.contains("rms_norm_rows"));
    EXPECT_FALSE(kernels.contains("fused_loop"));
  }
}

TEST(LanguageModels, RotaryEmbeddingIsOneLoop) {
  for (const int64_t half : {1, 8, 21}) {
    Case test(0);
    const Value x = test.input(test.whole_numbers({2, 3, 5, 2 * half}));
    const Value cos = test.input(test.whole_numbers({2, 1, 5, 2 * half}));
    const Value sin = test.input(test.whole_numbers({2, 1, 5, 2 * half}));
    const Value turned = concat({-slice(x, -1, half, half), slice(x, -1, 0, half)}, -1);
    const std::set<std::string> kernels = test.expect_match({x * cos + turned * sin}, 0);
    EXPECT_TRUE(half == 1 || kernels == std::set<std::string>{"fused_loop"});
  }
}

}  // namespace
}  // namespace kiln::testing
