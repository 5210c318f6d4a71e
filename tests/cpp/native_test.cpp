#include <filesystem>
#include <fstream>
#include <thread>

#include "core/elements.h"
#include "harness.h"
#include "kiln/kiln.h"
#include "kiln/npy.h"
#include "kiln/trainer.h"

namespace kiln::testing {
namespace {

// Files that an earlier release saved, with PyTorch's answers. They never change.
std::string kept(const std::string& name) { return KILN_TEST_FILES "/version1/" + name; }
std::string scratch(const std::string& name) { return ::testing::TempDir() + std::to_string(getpid()) + name; }

TEST(Version1, AProgramGivesPyTorchsAnswer) {
  const Tensor result = Program::load(kept("program.kiln")).run(std::vector{load_npy(kept("input.npy"))})[0];
  EXPECT_LE(relative_error(result, load_npy(kept("result.npy"))), 1e-5);
}

TEST(Version1, ACheckpointGoesOnAsPyTorchDid) {
  const Trainer trainer = Trainer::load(kept("checkpoint.kiln"));
  const std::vector inputs{load_npy(kept("input.npy")), tensor_of<int64_t>(DType::Int64, {3}, {2, 0, 1})};
  for (float loss : elements_of<float>(load_npy(kept("losses.npy"))))
    EXPECT_NEAR(*trainer.step(inputs)[0].data<float>(), loss, 1e-4);
}

TEST(Npy, EveryDtypeAndShapeSurvives) {
  for (int code = 0; code <= KILN_FLOAT64; ++code) {
    for (const Sizes& shape : {Sizes{}, Sizes{0, 2}, Sizes{5}, Sizes(kMaxRank, 1)}) {
      const Tensor tensor = tensor_of(static_cast<DType>(code), shape, std::vector<double>(element_count(shape), 1));
      save_npy(tensor, scratch("a.npy"));
      const Tensor loaded = load_npy(scratch("a.npy"));
      EXPECT_EQ(loaded.dtype(), code == KILN_BFLOAT16 ? DType::Float32 : tensor.dtype());
      EXPECT_EQ(loaded.shape(), shape);
      EXPECT_EQ(elements_of<double>(loaded), elements_of<double>(tensor));
    }
  }
  std::filesystem::remove(scratch("a.npy"));
}

TEST(Npy, EveryTruncationIsRefusedAndNoDamagedHeaderCrashes) {
  std::ifstream file(kept("result.npy"), std::ios::binary);
  const std::string whole{std::istreambuf_iterator<char>(file), {}};
  const auto is_refused = [](const std::string& content) {
    std::ofstream(scratch("b.npy"), std::ios::binary) << content;
    try {
      return load_npy(scratch("b.npy")).size() != 9;
    } catch (const FileError&) {
      return true;
    }
  };
  for (size_t length = 0; length < whole.size(); ++length) EXPECT_TRUE(is_refused(whole.substr(0, length))) << length;
  int refused = 0;
  for (size_t bit = 0; bit < size_t{8} * 80; ++bit) {
    std::string damaged = whole;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << bit % 8));
    refused += is_refused(damaged) ? 1 : 0;
  }
  EXPECT_GT(refused, 300);
  std::filesystem::remove(scratch("b.npy"));
}

class CApi : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(kiln_program_load(kept("program.kiln").c_str(), 2, 0, &program), KILN_OK); }
  void TearDown() override { kiln_program_free(program); }

  std::vector<float> run() const {
    kiln_results* results = nullptr;
    if (kiln_program_run(program, nullptr, &input, 1, &results) != KILN_OK) return {};
    const auto* scores = static_cast<const float*>(kiln_results_at(results, 0)->data);
    std::vector<float> copy(scores, scores + 9);
    kiln_results_free(results);
    return copy;
  }

  kiln_program* program = nullptr;
  Tensor samples = load_npy(kept("input.npy"));
  kiln_tensor input{KILN_FLOAT32, samples.rank(), samples.shape().data(), samples.bytes()};
};

TEST_F(CApi, DescribesAndRuns) {
  const kiln_method* method = kiln_program_method(program, 0);
  EXPECT_STREQ(method->name, "forward");
  EXPECT_EQ(Sizes(method->inputs->max_shape, method->inputs->max_shape + method->inputs->rank), (Sizes{64, 2, 6, 6}));
  EXPECT_EQ(kiln_program_method(program, 1), nullptr);
  EXPECT_STREQ(kiln_program_metadata(program, "purpose"), "test");
  EXPECT_LE(relative_error(tensor_of(DType::Float32, {3, 3}, run()), load_npy(kept("result.npy"))), 1e-5);
}

TEST_F(CApi, BadArgumentsAreErrors) {
  const auto complaint = [&](kiln_tensor given) {
    kiln_results* results = nullptr;
    EXPECT_EQ(kiln_program_run(program, nullptr, &given, 1, &results), KILN_INPUT_ERROR);
    return std::string(kiln_last_error());
  };
  EXPECT_EQ(complaint({99, input.rank, input.shape, input.data}), "Input 0 has an unknown dtype.");
  EXPECT_EQ(complaint({input.dtype, input.rank, input.shape, nullptr}), "Input 0 has null data.");
  EXPECT_NE(complaint({KILN_INT8, input.rank, input.shape, input.data}).find("float32"), std::string::npos);
  kiln_program* other = program;
  EXPECT_EQ(kiln_program_load(kept("input.npy").c_str(), 0, 0, &other), KILN_FILE_ERROR);
  EXPECT_EQ(other, nullptr);
  EXPECT_EQ(kiln_program_save(nullptr, "x"), KILN_INPUT_ERROR);
}

int64_t resident_bytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST_F(CApi, EightThreadsGetTheSameBitsAsOneWithFlatMemory) {
  const std::vector<float> expected = run();
  const auto call_on_threads = [&](int calls) {
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int call = 0; call < calls / 8; ++call) ASSERT_EQ(run(), expected);
      });
    }
  };
  call_on_threads(10'000);
  [[maybe_unused]] const int64_t before = resident_bytes();
  call_on_threads(100'000);
#ifndef KILN_SANITIZED  // a sanitizer holds on to freed memory
  EXPECT_LT(resident_bytes() - before, 1 << 20);
#endif
}

}  // namespace
}  // namespace kiln::testing
