#include "generate/batching.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "core/format.h"
#include "generate/sampling.h"

namespace kiln::generation {
namespace {

// A row joins a batch if there is room for this many new tokens. Most end long before their limit.
constexpr int64_t kLikelyGrowth = 64;

struct Active {
  Row* row;
  std::unique_ptr<Search> search;
};

int64_t length_of(const Row& row) { return std::ssize(row.prompt) + std::ssize(row.added); }

// The last token is never read back.
void check_room(const Capacity& capacity, const Row& row, int64_t count) {
  require<InputError>(std::ssize(row.prompt) + count - 1 <= capacity.length,
                      "{} tokens and {} new ones do not fit: {}, or ask for fewer.", row.prompt.size(), count,
                      capacity.length_text);
}

// What followed the latest earlier occurrence of the text's ending, for the longest ending that has one.
Tokens draft_from(const Tokens& text, int64_t most_ngram, int64_t most_tokens) {
  for (int64_t size = std::min(most_ngram, std::ssize(text) - 1); size > 0 && most_tokens > 0; --size) {
    const auto found = std::find_end(text.begin(), text.end() - 1, text.end() - size, text.end());
    if (found == text.end() - 1) continue;
    const std::span period(found + size, text.end());
    Tokens draft(most_tokens);
    for (size_t i = 0; i < draft.size(); ++i) draft[i] = period[i % period.size()];
    return draft;
  }
  return {};
}

class Batcher {
 public:
  Batcher(Predictor& predictor, const SearchContext& context)
      : predictor_(predictor), capacity_(predictor.capacity()), context_(context), settings_(context.settings) {}

  void run(std::span<Row> rows) {
    for (Row& row : rows) {
      check_room(capacity_, row, settings_.asks_for_count ? row.most_new : 1);
      waiting_.push_back(&row);
    }
    while (!waiting_.empty()) {
      const std::vector<Row*> batch = admit();
      predictor_.begin(batch[0]->source);
      detect_languages(batch);
      for (Row* row : batch) active_.push_back({row, search_for(context_, *row)});
      for (retire(); !active_.empty(); retire()) step();
    }
  }

 private:
  // Beams cannot be put aside later, so they get all the room that they could need.
  int64_t likely_cells(const Row& row) const {
    const int64_t left = std::min<int64_t>(row.most_new - std::ssize(row.added), INT32_MAX);
    return length_of(row) + (settings_.num_beams > 1 ? settings_.num_beams * left : std::min(left, kLikelyGrowth));
  }

  // The decoder after an encoder takes one position for all its rows.
  bool can_share(const Row& a, const Row& b) const {
    return !capacity_.has_encoder ||
           (length_of(a) == length_of(b) && (capacity_.pads_sources || a.source.shape() == b.source.shape()));
  }

  std::vector<Row*> admit() {
    std::vector<Row*> batch;
    for (int64_t cells = 0; !waiting_.empty(); waiting_.pop_front()) {
      Row* row = waiting_.front();
      cells += likely_cells(*row);
      const bool fits = cells <= capacity_.cells && (std::ssize(batch) + 1) * settings_.num_beams <= capacity_.rows;
      if (!batch.empty() && !(fits && can_share(*batch[0], *row))) break;
      batch.push_back(row);
    }
    return batch;
  }

  // All the rows are scored, so that the predictor encodes each source once.
  void detect_languages(const std::vector<Row*>& batch) {
    if (std::ranges::none_of(batch, &Row::detects_language)) return;
    std::deque<History> starts;
    std::vector<History*> histories;
    for (const Row* row : batch) histories.push_back(&starts.emplace_back(History{{row->prompt[0]}, row->source}));
    const std::vector<Tensor> scores = predictor_.score(histories);
    for (size_t i = 0; i < batch.size(); ++i) {
      if (!std::exchange(batch[i]->detects_language, false)) continue;
      std::vector<float> of_languages(scores[i].size(), -INFINITY);
      for (const auto& [name, token] : settings_.lang_to_id) {
        require<InputError>(token >= 0 && token < scores[i].size(), "The model has no token {} for {}.", token, name);
        of_languages[token] = scores[i].data<float>()[token];
      }
      batch[i]->given[1] = batch[i]->prompt[1] = best_token(of_languages);
    }
  }

  // Rows that have ended leave. So do the last ones if the cache is full: they are read again in a later batch.
  void retire() {
    std::erase_if(active_, [](const Active& each) { return each.search->histories().empty(); });
    int64_t cells = 0;
    for (const Active& each : active_) cells += length_of(*each.row);
    for (; active_.size() > 1 && cells > capacity_.cells; active_.pop_back()) {
      cells -= length_of(*active_.back().row);
      waiting_.push_front(active_.back().row);
    }
  }

  void step() {
    std::vector<History*> histories;
    for (const auto& [row, search] : active_) {
      check_room(capacity_, *row, std::ssize(search->histories()[0].tokens) - std::ssize(row->prompt) + 1);
      for (History& history : search->histories()) histories.push_back(&history);
    }
    if (active_.size() == 1 && settings_.num_beams == 1 && step_with_draft(*active_[0].row, *active_[0].search)) return;
    const std::vector<Tensor> scores = predictor_.score(histories);
    size_t first = 0;
    for (const Active& each : active_) {
      const size_t count = each.search->histories().size();
      each.search->advance(std::span(scores).subspan(first, count));
      first += count;
    }
  }

  // Each token is chosen as it would be without the draft, whose scores serve for as long as it guessed right.
  bool step_with_draft(const Row& row, Search& search) {
    const int64_t most = std::min({settings_.prompt_lookup_num_tokens, capacity_.drafts,
                                   row.most_new - std::ssize(row.added) - 1, capacity_.length - length_of(row)});
    const Tokens draft = draft_from(search.histories()[0].tokens, settings_.max_matching_ngram_size, most);
    if (draft.empty()) return false;
    const std::vector<Tensor> scores = predictor_.score_draft(search.histories()[0], draft);
    for (size_t i = 0; i < scores.size(); ++i) {
      if (i > 0 && (search.histories().empty() || row.added.back() != draft[i - 1])) break;
      search.advance({&scores[i], 1});
    }
    return true;
  }

  Predictor& predictor_;
  const Capacity& capacity_;
  const SearchContext& context_;
  const Settings& settings_;
  std::deque<Row*> waiting_;
  std::vector<Active> active_;
};

}  // namespace

void continue_rows(Predictor& predictor, const SearchContext& context, std::span<Row> rows) {
  Batcher(predictor, context).run(rows);
}

}  // namespace kiln::generation
