#pragma once

#include <array>

#include "generate/language_model.h"
#include "generate/settings.h"

namespace kiln::generation {

/// Some tokens, and where a cache holds them. A copy shares that part of the cache, as beams do.
struct History {
  Tokens tokens;
  /// The encoder's input, if there is an encoder.
  Tensor source;
  /// How many more cells it is likely to need, with all its copies.
  int64_t expected_growth = 0;

  /// The predictor's own: the cells that hold the first tokens, and the slot with the recurrent state after them.
  Sizes cells;
  int64_t slot = 0;
};

/// What a predictor can take in one step.
struct Capacity {
  int64_t rows = 1;
  /// Tokens in all the rows together.
  int64_t cells = INT64_MAX;
  int64_t drafts = 0;
  /// The most tokens in one row, and a sentence that says so.
  int64_t length = INT64_MAX;
  std::string length_text;
  bool has_encoder = false;
  bool pads_sources = false;
};

/// A way in which a program can score the token that comes next. Scores are float32 vectors, and the caller's own.
class Predictor {
 public:
  virtual ~Predictor() = default;

  const Capacity& capacity() const { return capacity_; }

  /// Starts on a batch. `source` is the first row's.
  virtual void begin(const Tensor& /*source*/) {}
  /// Fastest when each history goes on from one of the last call. All others lose their place in the cache.
  virtual std::vector<Tensor> score(std::span<History* const> histories) = 0;
  /// For a lone history: the scores after it, and perhaps after each token of the draft as well.
  virtual std::vector<Tensor> score_draft(History& history, const Tokens& /*draft*/) {
    return score(std::array{&history});
  }

 protected:
  Capacity capacity_;
};

/// Through the methods that Kiln adds to a Hugging Face model. Null if the program lacks them.
std::unique_ptr<Predictor> cached_predictor(const LanguageModel& program, const Settings& settings);
/// Through `forward`.
std::unique_ptr<Predictor> forward_predictor(const LanguageModel& program, const Settings& settings);

/// Longer prompts go in chunks, since a call's mask has a row of the cache's length for each token.
constexpr int64_t kMostAtOnce = 512;

}  // namespace kiln::generation
