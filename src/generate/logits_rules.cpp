#include "generate/logits_rules.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/format.h"
#include "generate/sampling.h"

namespace kiln::generation {
namespace {

using Scores = std::span<float>;
using Text = std::span<const int64_t>;

bool is_known(int64_t token, Scores scores) { return token >= 0 && token < std::ssize(scores); }

void ban(Scores scores, int64_t token) {
  if (is_known(token, scores)) scores[token] = -INFINITY;
}

void ban(Scores scores, Text tokens) {
  for (const int64_t token : tokens) ban(scores, token);
}

void ban_range(Scores scores, int64_t first, int64_t end) {
  const auto at = [&](int64_t token) { return scores.begin() + std::clamp<int64_t>(token, 0, std::ssize(scores)); };
  if (first < end) std::fill(at(first), at(end), -INFINITY);
}

void force(Scores scores, const Tokens& tokens) {
  std::ranges::fill(scores, -INFINITY);
  for (const int64_t token : tokens) {
    require<InputError>(is_known(token, scores), "The tokens {} are to be forced, but the model has only {}.", tokens,
                        scores.size());
    scores[token] = 0;
  }
}

// Whether the phrase's last token would complete it.
bool leads_into(Text tokens, Text phrase) {
  const Text start = phrase.first(phrase.size() - 1);
  return start.size() <= tokens.size() && std::ranges::equal(tokens.last(start.size()), start);
}

void penalize(Scores scores, Text seen, float penalty) {
  if (penalty == 1) return;
  std::vector<bool> is_done(scores.size());
  for (const int64_t token : seen) {
    if (!is_known(token, scores) || is_done[token]) continue;
    is_done[token] = true;
    scores[token] = scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty;
  }
}

void ban_ngrams(Scores scores, Text tokens, Text of, int64_t size) {
  for (int64_t first = 0; size > 0 && first + size <= std::ssize(of); ++first) {
    if (leads_into(tokens, of.subspan(first, size))) ban(scores, of[first + size - 1]);
  }
}

void apply_bans(const Settings& settings, const Row& row, Text tokens, Scores scores) {
  ban_ngrams(scores, tokens, tokens, settings.no_repeat_ngram_size);
  ban_ngrams(scores, tokens, row.source_tokens, settings.encoder_no_repeat_ngram_size);
  for (const Tokens& phrase : settings.bad_words_ids) {
    if (leads_into(tokens, phrase) && (phrase.size() > 1 || !settings.is_end(phrase[0]))) ban(scores, phrase.back());
  }
  const int64_t least =
      settings.min_new_tokens ? std::ssize(row.given) + *settings.min_new_tokens : settings.min_length;
  if (std::ssize(tokens) < least) ban(scores, settings.eos_token_id);
}

void remove_invalid(Scores scores) {
  constexpr float kMost = std::numeric_limits<float>::max();
  for (float& score : scores) score = std::isnan(score) ? 0 : std::clamp(score, -kMost, kMost);
}

void favor_ending(const Settings& settings, int64_t count, Scores scores) {
  const auto [start, factor] = *settings.exponential_decay_length_penalty;
  if (count <= start) return;
  const auto gain = static_cast<float>(std::pow(factor, count - start) - 1);
  for (const int64_t token : std::set(settings.eos_token_id.begin(), settings.eos_token_id.end())) {
    if (is_known(token, scores) && std::isfinite(scores[token])) scores[token] += std::fabs(scores[token]) * gain;
  }
}

// Timestamps open the text, come in pairs after that, and never go back.
void apply_timestamp_rules(const Settings& settings, Text added, Scores scores) {
  const int64_t first = *settings.no_timestamps_token_id + 1;
  const int64_t end = std::ssize(scores);
  require<InputError>(first < end, "The model has no timestamps after the token {}.", first - 1);
  const auto is_timestamp = [&](int64_t token) { return token >= first; };
  ban(scores, first - 1);
  const bool ends_in_one = !added.empty() && is_timestamp(added.back());
  const bool has_opened = ends_in_one && (added.size() < 2 || is_timestamp(added[added.size() - 2]));
  const bool has_closed = ends_in_one && !has_opened;
  if (has_opened) ban_range(scores, first, end);
  if (has_closed) ban_range(scores, 0, settings.eos_token_id.empty() ? first : settings.eos_token_id[0]);
  if (const auto latest = std::find_if(added.rbegin(), added.rend(), is_timestamp); latest != added.rend())
    ban_range(scores, first, *latest + (has_closed ? 0 : 1));
  if (added.empty()) {
    ban_range(scores, 0, first);
    if (const auto most = settings.max_initial_timestamp_index) ban_range(scores, first + *most + 1, end);
  }
  if (log_sum_exp(scores.subspan(first)) > std::ranges::max(scores.first(first))) ban_range(scores, 0, first);
}

}  // namespace

void apply_rules(const Settings& settings, const Row& row, Text added, Scores scores) {
  Tokens tokens = row.given;
  tokens.insert(tokens.end(), added.begin(), added.end());
  for (const auto& [phrase, bias] : settings.sequence_bias) {
    if (leads_into(tokens, phrase) && is_known(phrase.back(), scores))
      scores[phrase.back()] += static_cast<float>(bias);
  }
  penalize(scores, row.source_tokens, static_cast<float>(1 / settings.encoder_repetition_penalty));
  penalize(scores, Text(tokens).subspan(row.padding), static_cast<float>(settings.repetition_penalty));
  apply_bans(settings, row, tokens, scores);
  const bool forces_first = settings.forced_bos_token_id && row.given.size() == 1;
  if (forces_first && added.empty()) force(scores, {*settings.forced_bos_token_id});
  if (!settings.forced_eos_token_id.empty() && std::ssize(added) == row.most_new - 1)
    force(scores, settings.forced_eos_token_id);
  if (settings.remove_invalid_values) remove_invalid(scores);
  if (settings.exponential_decay_length_penalty) favor_ending(settings, std::ssize(added), scores);
  ban(scores, settings.suppress_tokens);
  if (added.size() == (forces_first ? 1 : 0)) ban(scores, settings.begin_suppress_tokens);
  if (settings.return_timestamps.value_or(false)) apply_timestamp_rules(settings, added, scores);
  if (settings.renormalize_logits) log_softmax(scores);
}

}  // namespace kiln::generation
