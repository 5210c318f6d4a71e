#pragma once

#include <functional>

#include "generate/predictor.h"
#include "generate/row.h"
#include "generate/stop_strings.h"

namespace kiln::generation {

/// What all rows of one generation share.
struct SearchContext {
  const Settings& settings;
  const StopStrings& stop_strings;
  /// Returns true to end the row.
  std::function<bool(int64_t row, int64_t token)> callback;

  bool ends(const History& history, int64_t token) const {
    return settings.is_end(token) || stop_strings.are_reached(history.tokens, token);
  }
};

/// Chooses one row's tokens, step by step, and leaves them in its `added`.
class Search {
 public:
  Search(const SearchContext& context, Row& row);
  virtual ~Search() = default;

  /// What the next step must score. There are none once the row has ended.
  std::vector<History>& histories() { return histories_; }
  /// Takes the scores for each history.
  virtual void advance(std::span<const Tensor> scores) = 0;

 protected:
  std::span<const int64_t> added_in(const History& history) const {
    return std::span(history.tokens).subspan(row_.prompt.size());
  }

  const SearchContext& context_;
  Row& row_;
  std::vector<History> histories_;
};

/// Greedy decoding, sampling or beam search, as the settings say. It goes on from what the row has added so far.
std::unique_ptr<Search> search_for(const SearchContext& context, Row& row);

}  // namespace kiln::generation
