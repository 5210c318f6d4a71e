#include "generate/settings.h"

#include <algorithm>
#include <cmath>

#include "core/format.h"
#include "formats/json.h"

namespace kiln::generation {
namespace {

using Test = bool (*)(const Json&);

constexpr int64_t kMostWhole = int64_t{1} << 62;
constexpr int64_t kMostBeams = 4096;

template <int64_t kLeast = -kMostWhole, int64_t kMost = kMostWhole>
bool is_whole(const Json& value) {
  if (!value.is_number_integer() || (value.is_number_unsigned() && value.get<uint64_t>() > kMost)) return false;
  return value.get<int64_t>() >= kLeast && value.get<int64_t>() <= kMost;
}

bool is_flag(const Json& value) { return value.is_boolean(); }
bool is_text(const Json& value) { return value.is_string(); }
bool is_filled_text(const Json& value) { return value.is_string() && !value.get_ref<const std::string&>().empty(); }
bool is_bias(const Json& value) { return value.is_number() || value == "Infinity" || value == "-Infinity"; }
bool is_token_or_null(const Json& value) { return value.is_null() || is_whole(value); }

template <Test kItem>
bool is_list(const Json& value) {
  return value.is_array() && std::all_of(value.begin(), value.end(), kItem);
}

template <Test kItem>
bool is_one_or_list(const Json& value) {
  return kItem(value) || is_list<kItem>(value);
}

template <Test kFirst, Test kSecond>
bool is_pair(const Json& value) {
  return value.is_array() && value.size() == 2 && kFirst(value[0]) && kSecond(value[1]);
}

bool is_phrase(const Json& value) { return is_list<is_whole<>>(value) && !value.empty(); }

struct Kind {
  std::string_view wanted;
  Test holds;
};

constexpr Kind kFlag{"True or False", is_flag};
constexpr Kind kToken{"a whole number", is_whole<>};
constexpr Kind kTokens{"a token or a list of them", is_one_or_list<is_whole<>>};
constexpr Kind kCount{"a whole number from 0 up", is_whole<0>};
constexpr Kind kBeams{"a whole number from 1 to 4096", is_whole<1, kMostBeams>};
constexpr Kind kFrames{"a whole number from 0 to 1048576", is_whole<0, 1 << 20>};
constexpr Kind kNumber{"a number", [](const Json& value) { return value.is_number(); }};
constexpr Kind kScale{"a number from 0 up", [](const Json& value) { return value.is_number() && value >= 0.0; }};
constexpr Kind kFactor{"a number above 0", [](const Json& value) { return value.is_number() && value > 0.0; }};
constexpr Kind kShare{"above 0 and at most 1", [](const Json& value) { return kFactor.holds(value) && value <= 1.0; }};
constexpr Kind kCutoff{"from 0 to 1", [](const Json& value) { return kScale.holds(value) && value <= 1.0; }};
constexpr Kind kPhrases{"a list of lists of tokens", is_list<is_phrase>};
constexpr Kind kBiases{"a list of [tokens, bias]", is_list<is_pair<is_phrase, is_bias>>};
constexpr Kind kDecay{"[start, factor]", is_pair<is_whole<>, is_bias>};
constexpr Kind kStopping{"True, False or 'never'",
                         [](const Json& value) { return is_flag(value) || is_whole<0, 1>(value) || value == "never"; }};
constexpr Kind kText{"a string", is_text};
constexpr Kind kTexts{"a string that is not empty, or a list of them", is_one_or_list<is_filled_text>};
constexpr Kind kNamed{"a list of [name, token]", is_list<is_pair<is_text, is_whole<>>>};
constexpr Kind kPlaced{"a list of [place, token]", is_list<is_pair<is_whole<>, is_token_or_null>>};

template <class T>
T parsed(const Json& value) {
  if constexpr (std::is_same_v<T, double>) {
    return real_from_json(value);
  } else if constexpr (std::is_same_v<T, EarlyStopping>) {
    if (value.is_string()) return EarlyStopping::Never;
    return value == true || value == 1 ? EarlyStopping::Yes : EarlyStopping::No;
  } else if constexpr (std::is_integral_v<T> || std::is_same_v<T, std::string>) {
    return value.get<T>();
  } else if constexpr (requires(T optional) { optional.has_value(); }) {
    return value.is_null() ? T() : T(parsed<typename T::value_type>(value));
  } else if constexpr (requires(T pair) { pair.first; }) {
    return {parsed<typename T::first_type>(value[0]), parsed<typename T::second_type>(value[1])};
  } else {
    T items;
    for (const Json& item : value) items.push_back(parsed<typename T::value_type>(item));  // a scalar is one item
    return items;
  }
}

template <auto kField>
void assign(Settings& settings, const Json& value) {
  settings.*kField = parsed<std::remove_reference_t<decltype(settings.*kField)>>(value);
}

enum class Use : uint8_t { Always, Sampling, Speech };

struct Option {
  std::string_view name;
  void (*assign)(Settings&, const Json&);
  Kind kind;
  Use use = Use::Always;
};

#define KILN_OPTION(name, ...) {#name, assign<&Settings::name>, __VA_ARGS__}
constexpr Option kOptions[] = {
    KILN_OPTION(eos_token_id, kTokens),
    KILN_OPTION(pad_token_id, kToken),
    KILN_OPTION(decoder_start_token_id, kToken),
    KILN_OPTION(stop_strings, kTexts),
    KILN_OPTION(max_new_tokens, kCount),
    KILN_OPTION(max_length, kCount),
    KILN_OPTION(min_new_tokens, kCount),
    KILN_OPTION(min_length, kCount),
    KILN_OPTION(sequence_bias, kBiases),
    KILN_OPTION(repetition_penalty, kFactor),
    KILN_OPTION(encoder_repetition_penalty, kFactor),
    KILN_OPTION(no_repeat_ngram_size, kCount),
    KILN_OPTION(encoder_no_repeat_ngram_size, kCount),
    KILN_OPTION(bad_words_ids, kPhrases),
    KILN_OPTION(forced_bos_token_id, kToken),
    KILN_OPTION(forced_eos_token_id, kTokens),
    KILN_OPTION(remove_invalid_values, kFlag),
    KILN_OPTION(exponential_decay_length_penalty, kDecay),
    KILN_OPTION(suppress_tokens, kTokens),
    KILN_OPTION(begin_suppress_tokens, kTokens),
    KILN_OPTION(renormalize_logits, kFlag),
    KILN_OPTION(do_sample, kFlag),
    KILN_OPTION(temperature, kScale),
    KILN_OPTION(top_k, kCount, Use::Sampling),
    KILN_OPTION(top_p, kShare, Use::Sampling),
    KILN_OPTION(min_p, kCutoff, Use::Sampling),
    KILN_OPTION(typical_p, kShare, Use::Sampling),
    KILN_OPTION(epsilon_cutoff, kCutoff, Use::Sampling),
    KILN_OPTION(eta_cutoff, kCutoff, Use::Sampling),
    KILN_OPTION(num_beams, kBeams),
    KILN_OPTION(length_penalty, kNumber),
    KILN_OPTION(early_stopping, kStopping),
    KILN_OPTION(prompt_lookup_num_tokens, kCount),
    KILN_OPTION(max_matching_ngram_size, kCount),
    KILN_OPTION(language, kTexts, Use::Speech),
    KILN_OPTION(task, kText, Use::Speech),
    KILN_OPTION(lang_to_id, kNamed, Use::Speech),
    KILN_OPTION(task_to_id, kNamed, Use::Speech),
    KILN_OPTION(forced_decoder_ids, kPlaced, Use::Speech),
    KILN_OPTION(no_timestamps_token_id, kCount, Use::Speech),
    KILN_OPTION(prev_sot_token_id, kToken),
    KILN_OPTION(max_initial_timestamp_index, kCount),
    KILN_OPTION(return_timestamps, kFlag, Use::Speech),
    KILN_OPTION(condition_on_prev_tokens, kFlag, Use::Speech),
    KILN_OPTION(seed, kCount),
    KILN_OPTION(position_limit, kCount),
    KILN_OPTION(adds_start_token, kFlag),
    KILN_OPTION(rope_thresholds, kTokens),
    KILN_OPTION(own_method, kText),
    KILN_OPTION(window_frames, kFrames),
    KILN_OPTION(language_names, kNamed, Use::Speech),
};
#undef KILN_OPTION

// As the first release's files have them.
constexpr std::pair<const char*, const char*> kFormerNames[] = {{"endings", "eos_token_id"},
                                                                {"padding", "pad_token_id"},
                                                                {"decoder_start", "decoder_start_token_id"},
                                                                {"banned", "suppress_tokens"},
                                                                {"banned_first", "begin_suppress_tokens"}};

// These change the speed or what is reported, or matter only beside an option that is refused.
constexpr std::string_view kHarmless =
    " transformers_version use_cache cache_implementation max_cache_len compile_config disable_compile low_memory"
    " prefill_chunk_size continuous_batching_config output_attentions output_hidden_states output_scores output_logits"
    " return_dict_in_generate num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold"
    " assistant_early_exit assistant_lookbehind target_lookbehind use_mtp diversity_penalty alignment_heads"
    " is_multilingual ";

// Kiln lacks these, and at these values they do nothing.
constexpr std::pair<std::string_view, int> kNeutral[] = {
    {"num_return_sequences", 1}, {"num_beam_groups", 1}, {"guidance_scale", 1}, {"penalty_alpha", 0}};

bool does_nothing(const std::string& name, const Json& value) {
  return value.is_null() || value == false || (value.is_array() && value.empty()) ||
         kHarmless.find(" " + name + " ") != std::string_view::npos ||
         std::ranges::any_of(kNeutral, [&](const auto& entry) { return entry.first == name && value == entry.second; });
}

template <class Failure>
Json object_from(const std::string& text, std::string_view what) {
  Json json;
  try {
    json = parse_json(text);
  } catch (const std::exception& error) {
    fail<Failure>("{} cannot be read: {}", what, error.what());
  }
  require<Failure>(json.is_object(), "{} must be a JSON object.", what);
  return json;
}

Json stored_options(const std::map<std::string, std::string>& metadata) {
  const auto found = metadata.find("generation");
  if (found == metadata.end()) return Json::object();
  Json stored = object_from<FileError>(found->second, "The program's metadata 'generation' is damaged: it");
  for (const auto& [former, name] : kFormerNames) {
    if (!stored.contains(former)) continue;
    stored[name] = Json(stored[former]);
    stored.erase(former);
  }
  return stored;
}

void take_option(Settings& settings, const std::string& name, const Json& value, bool is_given, bool is_speech) {
  const Option* option = std::ranges::find(kOptions, name, &Option::name);
  const bool is_known = option != std::end(kOptions);
  if (is_known && !value.is_null() && (is_speech || option->use != Use::Speech)) {
    if (option->kind.holds(value)) return option->assign(settings, value);
    const std::string complaint = message("{} is {}, but must be {}.", name, write_json(value), option->kind.wanted);
    if (is_given) throw InputError(complaint);
    fail<FileError>("The program's metadata 'generation' is damaged: {}", complaint);
  }
  if (does_nothing(name, value)) return;
  require<InputError>(!(is_given && is_known), "{} applies only to a multitask speech model, such as Whisper.", name);
  require<InputError>(!is_given, "generate() has no option '{}'.", name);
  fail<UnsupportedError>(
      "The model's generation configuration has {0}={1}, which Kiln lacks. Pass {0}=None to generate() to go without "
      "it.",
      name, write_json(value));
}

}  // namespace

bool Settings::is_end(int64_t token) const { return std::ranges::count(eos_token_id, token) > 0; }

Settings settings_for(const std::map<std::string, std::string>& metadata, const std::string& options) {
  const Json given = object_from<InputError>(options, "The options");
  const auto gives = [&](std::string_view name) { return given.contains(name) && !given.at(name).is_null(); };
  Json merged = stored_options(metadata);
  merged.update(given);
  const bool is_speech = merged.contains("window_frames");
  Settings settings;
  for (const auto& [name, value] : merged.items()) take_option(settings, name, value, given.contains(name), is_speech);

  settings.asks_for_count = gives("max_new_tokens");
  if (gives("temperature") && !given.contains("do_sample")) settings.do_sample = true;
  if (settings.temperature == 0) settings.do_sample = false;
  for (const Option& option : kOptions) {
    require<InputError>(settings.do_sample || option.use != Use::Sampling || !gives(option.name),
                        "{} applies only when sampling. Give a temperature above 0 too.", option.name);
  }
  require<UnsupportedError>(!settings.do_sample || settings.num_beams == 1,
                            "Kiln cannot sample with num_beams={}. Pass num_beams=1 or temperature=0 to generate().",
                            settings.num_beams);
  require<UnsupportedError>(settings.own_method.empty(),
                            "This model generates through its own {}(), which Kiln cannot follow. Call the program for "
                            "its scores instead.",
                            settings.own_method);
  return settings;
}

}  // namespace kiln::generation
