#pragma once

#include <map>
#include <optional>
#include <string>

#include "kiln/tensor.h"

namespace kiln::generation {

using Tokens = std::vector<int64_t>;
using NamedTokens = std::vector<std::pair<std::string, int64_t>>;

enum class EarlyStopping : uint8_t { No, Yes, Never };

/// Names and meanings are those of `transformers.GenerationConfig`, but for the last group.
struct Settings {
  Tokens eos_token_id;
  std::optional<int64_t> pad_token_id;
  int64_t decoder_start_token_id = 0;
  std::vector<std::string> stop_strings;

  std::optional<int64_t> max_new_tokens;
  std::optional<int64_t> max_length;
  std::optional<int64_t> min_new_tokens;
  int64_t min_length = 0;

  std::vector<std::pair<Tokens, double>> sequence_bias;
  double repetition_penalty = 1;
  double encoder_repetition_penalty = 1;
  int64_t no_repeat_ngram_size = 0;
  int64_t encoder_no_repeat_ngram_size = 0;
  std::vector<Tokens> bad_words_ids;
  std::optional<int64_t> forced_bos_token_id;
  Tokens forced_eos_token_id;
  bool remove_invalid_values = false;
  std::optional<std::pair<int64_t, double>> exponential_decay_length_penalty;
  Tokens suppress_tokens;
  Tokens begin_suppress_tokens;
  bool renormalize_logits = false;

  bool do_sample = false;
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
  double typical_p = 1;
  double epsilon_cutoff = 0;
  double eta_cutoff = 0;

  int64_t num_beams = 1;
  double length_penalty = 1;
  EarlyStopping early_stopping = EarlyStopping::No;

  int64_t prompt_lookup_num_tokens = 0;
  int64_t max_matching_ngram_size = 2;

  /// One for all rows, or one for each.
  std::vector<std::string> language;
  std::optional<std::string> task;
  NamedTokens lang_to_id;
  NamedTokens task_to_id;
  std::vector<std::pair<int64_t, std::optional<int64_t>>> forced_decoder_ids;
  std::optional<int64_t> no_timestamps_token_id;
  std::optional<int64_t> prev_sot_token_id;
  std::optional<int64_t> max_initial_timestamp_index;
  std::optional<bool> return_timestamps;
  bool condition_on_prev_tokens = false;

  std::optional<int64_t> seed;
  /// Whether the call itself gave `max_new_tokens`. A model's own limit is often far off, and seldom reached.
  bool asks_for_count = false;
  /// How many tokens the model can read.
  std::optional<int64_t> position_limit;
  /// Whether the start token is put before `decoder_input_ids` that lack it.
  bool adds_start_token = false;
  /// Past each of these lengths, the model encodes every position differently.
  Sizes rope_thresholds;
  /// The method by which the model departs from the usual decoding loop, if it does.
  std::string own_method;
  /// For a multitask speech model: the frames of features that it reads at once, and its languages' other names.
  int64_t window_frames = 0;
  NamedTokens language_names;

  bool is_end(int64_t token) const;
};

/// The generation configuration in a program's metadata, under the call's own options, which are a JSON object.
Settings settings_for(const std::map<std::string, std::string>& metadata, const std::string& options);

}  // namespace kiln::generation
