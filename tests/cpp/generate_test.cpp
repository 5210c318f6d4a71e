#include "kiln/generate.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "core/elements.h"
#include "generate/cells.h"
#include "generate/sampling.h"
#include "generate/tensors.h"
#include "kiln/kiln.h"

namespace kiln::generation {
namespace {

constexpr const char* kLanguageModel = KILN_TEST_FILES "/version1/release/language.kiln";

Tokens continued_without_cache(const Program& program, Tokens tokens, int count) {
  for (int i = 0; i < count; ++i) {
    const Sizes shape{1, std::ssize(tokens)};
    const std::array inputs{vector_of(tokens).reshaped(shape), vector_of(Sizes(shape[1], 1)).reshaped(shape)};
    const auto scores = elements_of<float>(row_of(row_of(program.run(inputs)[0], 0), shape[1] - 1));
    tokens.push_back(std::ranges::max_element(scores) - scores.begin());
  }
  return tokens;
}

TEST(Generate, ThreadsTakeTurnsAtOneCache) {
  const Program program = Program::load(kLanguageModel);
  std::vector<std::jthread> threads;
  for (const Tokens& prompt : {Tokens{5, 6, 7}, Tokens{9}, Tokens{5, 3}}) {
    threads.emplace_back([&program, prompt] {
      const Generation result = generate(program, {.input = vector_of(prompt), .options = R"({"max_new_tokens": 9})"});
      EXPECT_EQ(elements_of<int64_t>(result.sequences), continued_without_cache(program, prompt, 9));
    });
  }
}

TEST(Generate, NamesAWrongOption) {
  const Program program = Program::load(kLanguageModel);
  for (const char* options : {"", "[]", R"({"top_k": 3})", R"({"num_beams": 0})", R"({"seed": 18446744073709551615})",
                              R"({"language": "de"})", R"({"max_new_tokens": 99})", R"({"unheard_of": 1})"}) {
    EXPECT_THROW(generate(program, {.input = vector_of(Tokens{5}), .options = options}), InputError) << options;
  }
  EXPECT_THROW(generate(program, {}), InputError);
}

TEST(Generate, ACallbackInCEndsItsRow) {
  kiln_program* program = nullptr;
  ASSERT_EQ(kiln_program_load(kLanguageModel, 1, 0, &program), KILN_OK);
  std::array<int64_t, 4> prompts{5, 6, 9, 3};
  const std::array<int64_t, 2> shape{2, 2};
  const kiln_tensor input{KILN_INT64, 2, shape.data(), prompts.data()};
  int calls = 0;
  const auto callback = [](void* context, int64_t row, int64_t) {
    ++*static_cast<int*>(context);
    return row == 0 ? 1 : 0;
  };
  const kiln_generation_request request{&input, nullptr, nullptr, R"({"max_new_tokens": 3})", callback, &calls};
  kiln_results* results = nullptr;
  ASSERT_EQ(kiln_program_generate(program, &request, &results), KILN_OK) << kiln_last_error();
  const auto* sequences = static_cast<const int64_t*>(kiln_results_at(results, 0)->data);
  const auto* counts = static_cast<const int64_t*>(kiln_results_at(results, 1)->data);
  EXPECT_EQ(Tokens(sequences + 5, sequences + 10), continued_without_cache(Program::load(kLanguageModel), {9, 3}, 3));
  EXPECT_EQ((Sizes{counts[0], counts[1], calls}), (Sizes{1, 3, 4}));
  kiln_results_free(results);
  EXPECT_EQ(kiln_program_generate(program, nullptr, &results), KILN_INPUT_ERROR);
  kiln_program_free(program);
}

TEST(Sampling, TiesGoToTheFirstAndNaNIsRefused) {
  std::vector<float> scores(100, -INFINITY);
  EXPECT_THROW(best_token(scores), Error);
  scores[40] = scores[70] = 2;
  scores[99] = 1;
  EXPECT_EQ(best_token(scores), 40);
  EXPECT_EQ(best_tokens(scores, 5), (Tokens{40, 70, 99}));
  EXPECT_EQ(sample(scores, {.top_k = 1}, 0.75), 70);
  scores[75] = NAN;
  EXPECT_THROW(best_token(scores), Error);
  EXPECT_THROW(best_tokens(scores, 1), Error);
}

TEST(Cells, RowsStayTogetherAndCopiesShare) {
  History a{.tokens = {1, 1}, .expected_growth = 3};
  History b{.tokens = {1}, .expected_growth = 3};
  ASSERT_TRUE(assign_cells(std::array{&a, &b}, 16));
  EXPECT_EQ(b.cells, Sizes{5});
  a.tokens.push_back(2);
  History copy = a;
  EXPECT_EQ(assign_slots(std::array{&a, &copy}), (Sizes{0, 1}));
  EXPECT_FALSE(assign_cells(std::array{&a, &copy}, 3));
  ASSERT_TRUE(assign_cells(std::array{&a, &copy}, 4));
  EXPECT_EQ(a.cells, (Sizes{0, 1, 2}));
  EXPECT_EQ(copy.cells, (Sizes{0, 1, 3}));
}

}  // namespace
}  // namespace kiln::generation
