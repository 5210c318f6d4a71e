#include "generate/search.h"

#include <algorithm>
#include <cmath>

#include "core/random.h"
#include "generate/logits_rules.h"
#include "generate/sampling.h"

namespace kiln::generation {
namespace {

std::span<float> floats_of(const Tensor& scores) { return {scores.data<float>(), static_cast<size_t>(scores.size())}; }

// Greedy decoding and sampling.
class SingleSearch final : public Search {
 public:
  using Search::Search;

  void advance(std::span<const Tensor> all) override {
    const Settings& settings = context_.settings;
    const std::span<float> scores = floats_of(all[0]);
    apply_rules(settings, row_, row_.added, scores);
    const int64_t token = settings.do_sample ? sample(scores, settings, uniform()) : best_token(scores);
    const bool ends = context_.ends(histories_[0], token);
    histories_[0].tokens.push_back(token);
    row_.added.push_back(token);
    if (context_.callback(row_.index, token) || ends || std::ssize(row_.added) == row_.most_new) histories_.clear();
  }

 private:
  // It depends on the row and the step alone, so neither batching nor drafting changes what is drawn.
  double uniform() const {
    const RandomStream stream(*context_.settings.seed, row_.index, row_.window);
    const int64_t step = std::ssize(row_.added);
    return stream.uniform(2 * step) + 0x1p-24 * stream.uniform(2 * step + 1);
  }
};

class BeamSearch final : public Search {
 public:
  using Search::Search;

  void advance(std::span<const Tensor> scores) override {
    const Settings& settings = context_.settings;
    const auto width = static_cast<size_t>(settings.num_beams);
    const int64_t length = std::ssize(added_in(histories_[0])) + 1;
    const std::vector<Extension> extensions = best_extensions(scores);
    std::vector<Extension> going_on;
    for (size_t rank = 0; rank < extensions.size(); ++rank) {
      const Extension& extension = extensions[rank];
      const History& parent = histories_[extension.beam];
      if (length < row_.most_new && !context_.ends(parent, extension.token)) {
        if (going_on.size() < width) going_on.push_back(extension);
      } else if (rank < width) {
        Tokens tokens(added_in(parent).begin(), added_in(parent).end());
        tokens.push_back(extension.token);
        finished_.push_back({penalized(extension.total, length), std::move(tokens)});
      }
    }
    std::ranges::stable_sort(finished_, std::greater(), &Finished::score);
    finished_.resize(std::min(finished_.size(), width));
    if (going_on.empty() || is_settled(going_on[0].total, length)) return finish();
    extend(std::move(going_on));
  }

 private:
  struct Extension {
    double total;
    size_t beam;
    int64_t token;
  };

  struct Finished {
    double score;
    Tokens tokens;
  };

  double penalized(double total, int64_t length) const {
    return total / std::pow(length, context_.settings.length_penalty);
  }

  std::vector<Extension> best_extensions(std::span<const Tensor> all) const {
    const Settings& settings = context_.settings;
    // Enough that all beams go on, even if each one's likeliest tokens end it.
    const int64_t count = std::max<int64_t>(2, 1 + std::ssize(settings.eos_token_id)) * settings.num_beams;
    std::vector<Extension> extensions;
    for (size_t beam = 0; beam < histories_.size(); ++beam) {
      const std::span<float> scores = floats_of(all[beam]);
      log_softmax(scores);
      apply_rules(settings, row_, added_in(histories_[beam]), scores);
      for (const int64_t token : best_tokens(scores, count))
        extensions.push_back({totals_[beam] + scores[token], beam, token});
    }
    std::ranges::stable_sort(extensions, std::greater(), &Extension::total);
    extensions.resize(std::min(std::ssize(extensions), count));
    return extensions;
  }

  bool is_settled(double best_total, int64_t length) const {
    const Settings& settings = context_.settings;
    if (std::ssize(finished_) < settings.num_beams) return false;
    const bool gains_by_length = settings.early_stopping == EarlyStopping::Never && settings.length_penalty > 0;
    return settings.early_stopping == EarlyStopping::Yes ||
           penalized(best_total, gains_by_length ? row_.most_new : length) <= finished_.back().score;
  }

  void extend(std::vector<Extension> extensions) {
    // Neighbours then share the longest starts, which a cache of one text does not read again.
    std::ranges::stable_sort(extensions, {}, &Extension::beam);
    std::vector<History> next;
    totals_.clear();
    for (const Extension& extension : extensions) {
      next.push_back(histories_[extension.beam]);
      next.back().tokens.push_back(extension.token);
      totals_.push_back(extension.total);
    }
    histories_ = std::move(next);
  }

  void finish() {
    histories_.clear();
    if (finished_.empty()) return;
    for (const int64_t token : finished_[0].tokens) {
      row_.added.push_back(token);
      if (context_.callback(row_.index, token)) return;
    }
  }

  /// The log-probability of each history's new tokens.
  std::vector<double> totals_{0};
  std::vector<Finished> finished_;
};

}  // namespace

Search::Search(const SearchContext& context, Row& row) : context_(context), row_(row) {
  const int64_t left = row.most_new - std::ssize(row.added);
  if (left == 0) return;
  histories_.push_back({row.prompt, row.source, std::min<int64_t>(left, INT32_MAX) * context.settings.num_beams});
  histories_[0].tokens.insert(histories_[0].tokens.end(), row.added.begin(), row.added.end());
}

std::unique_ptr<Search> search_for(const SearchContext& context, Row& row) {
  if (context.settings.num_beams > 1) return std::make_unique<BeamSearch>(context, row);
  return std::make_unique<SingleSearch>(context, row);
}

}  // namespace kiln::generation
