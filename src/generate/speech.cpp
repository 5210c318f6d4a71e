#include "generate/speech.h"

#include <algorithm>
#include <cctype>

#include "core/format.h"
#include "generate/batching.h"
#include "generate/prompts.h"
#include "generate/tensors.h"

namespace kiln::generation {
namespace {

constexpr double kSecondsPerTimestamp = 0.02;
constexpr int64_t kFramesPerTimestamp = 2;

int64_t frames_of(const Tensor& features) {
  require<InputError>(is_floating(features.dtype()) && features.rank() == 3 && features.size() > 0,
                      "This model takes features of sound as [batch, bins, frames], but got {}{}.", features.dtype(),
                      features.shape());
  return features.shape()[2];
}

// Padded with zeros to the model's window.
Tensor window_of(const Tensor& features, int64_t row, int64_t first, int64_t count, int64_t width) {
  const int64_t bins = features.shape()[1];
  const int64_t size = size_of(features.dtype());
  Tensor window = Tensor::zeros(features.dtype(), {1, bins, width});
  for (int64_t bin = 0; bin < bins; ++bin) {
    std::copy_n(row_of(row_of(features, row), bin).bytes() + first * size, count * size,
                window.bytes() + bin * width * size);
  }
  return window;
}

std::optional<int64_t> token_named(const NamedTokens& tokens, const std::string& name) {
  const auto found = std::ranges::find(tokens, name, &NamedTokens::value_type::first);
  return found == tokens.end() ? std::nullopt : std::optional(found->second);
}

int64_t language_token(const Settings& settings, std::string name) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  for (const auto& token :
       {token_named(settings.lang_to_id, name), token_named(settings.lang_to_id, "<|" + name + "|>"),
        token_named(settings.language_names, name)}) {
    if (token) return *token;
  }
  fail<InputError>("The model has no language '{}'. Give a name or a code that it knows, as in 'german' or 'de'.",
                   name);
}

void set_own_prompt(Row& row, const Settings& settings) {
  Tokens& prompt = row.prompt = {settings.decoder_start_token_id};
  const auto& forced = settings.forced_decoder_ids;
  const bool is_forced = settings.language.empty() && !settings.task && !forced.empty();
  if (!settings.language.empty()) {
    prompt.push_back(language_token(settings, settings.language[settings.language.size() > 1 ? row.index : 0]));
  } else if (!settings.lang_to_id.empty() && !(is_forced && forced[0].second)) {
    prompt.push_back(settings.lang_to_id[0].second);
    row.detects_language = true;
  }
  for (int64_t i = 0; is_forced && i < std::ssize(forced); ++i) {
    require<UnsupportedError>(forced[i].first == i + 1,
                              "The model's forced_decoder_ids must fill the places from 1 on.");
    if (forced[i].second) prompt.push_back(*forced[i].second);
  }
  if (settings.task || (!settings.language.empty() && !settings.task_to_id.empty())) {
    const std::string task = settings.task.value_or("transcribe");
    const std::optional<int64_t> token = token_named(settings.task_to_id, task);
    require<InputError>(token.has_value(), "The model has no task '{}'.", task);
    prompt.push_back(*token);
  }
  if (prompt.size() > (row.detects_language ? 2 : 1) && prompt.back() == settings.no_timestamps_token_id)
    prompt.pop_back();
  if (settings.no_timestamps_token_id && !*settings.return_timestamps)
    prompt.push_back(*settings.no_timestamps_token_id);
}

int64_t position_limit(const Settings& settings) { return settings.position_limit.value_or(INT32_MAX); }

// For these models max_length leaves out the prompt.
void set_most_new(Row& row, const Settings& settings) {
  const int64_t prompt = std::ssize(row.prompt);
  std::optional<int64_t> length = settings.max_length;
  if (length) length = std::min(*length + std::min(prompt, position_limit(settings) / 2 - 1), position_limit(settings));
  row.given = row.prompt;
  row.most_new = most_new_tokens(settings, length, prompt);
}

// One row's way through its features.
class Transcript {
 public:
  Transcript(const Settings& settings, Row first, int64_t frames)
      : settings_(settings),
        first_timestamp_(*settings.no_timestamps_token_id + 1),
        next_(std::move(first)),
        frames_(frames) {}

  bool is_done() const { return seek_ >= frames_; }
  void stop() { seek_ = frames_; }
  std::vector<SpeechSegment>& segments() { return segments_; }

  Row next_window(const Tensor& features) const {
    Row row = next_;
    row.source = window_of(features, row.index, seek_, window_frames(), settings_.window_frames);
    if (settings_.condition_on_prev_tokens && !segments_.empty()) {
      const Tokens earlier = earlier_text();
      row.prompt.insert(row.prompt.begin(), earlier.begin(), earlier.end());
    }
    set_most_new(row, settings_);
    return row;
  }

  /// Takes the whole segments that a window gave, and moves on to where they end.
  void add(const Row& row) {
    if (next_.detects_language) next_.prompt = row.prompt;
    next_.detects_language = false;
    ++next_.window;
    Tokens tokens = row.added;
    if (!tokens.empty() && settings_.is_end(tokens.back())) tokens.pop_back();
    const int64_t count = std::ssize(tokens);
    const auto is_timestamp = [&](int64_t i) { return i >= 0 && tokens[i] >= first_timestamp_; };
    Sizes ends;
    for (int64_t i = 1; i < count; ++i) {
      if (is_timestamp(i - 1) && is_timestamp(i)) ends.push_back(i);
    }
    if (ends.empty()) return add_unsplit(std::move(tokens));
    const bool is_complete = is_timestamp(count - 1) && !is_timestamp(count - 2);
    if (is_complete) ends.push_back(count);
    int64_t first = 0;
    for (const int64_t end : ends) {
      segments_.push_back(
          {time_of(tokens[first]), time_of(tokens[end - 1]), {tokens.begin() + first, tokens.begin() + end}});
      first = end;
    }
    if (!is_complete) segments_.back().tokens.push_back(tokens[first]);
    const int64_t heard = (tokens[first - 1] - first_timestamp_) * kFramesPerTimestamp;
    seek_ += is_complete || heard == 0 ? window_frames() : heard;
  }

 private:
  int64_t window_frames() const { return std::min(frames_ - seek_, settings_.window_frames); }

  double time_of(int64_t timestamp) const {
    return (static_cast<double>(seek_) / kFramesPerTimestamp + static_cast<double>(timestamp - first_timestamp_)) *
           kSecondsPerTimestamp;
  }

  void add_unsplit(Tokens tokens) {
    const auto last =
        std::find_if(tokens.rbegin(), tokens.rend(), [&](int64_t each) { return each >= first_timestamp_; });
    const bool has_end = last != tokens.rend() && *last != first_timestamp_;
    const double end = time_of(has_end ? *last : first_timestamp_ + window_frames() / kFramesPerTimestamp);
    segments_.push_back({time_of(first_timestamp_), end, std::move(tokens)});
    seek_ += window_frames();
  }

  // As much of the transcript as fills half the decoder.
  Tokens earlier_text() const {
    Tokens text;
    for (const SpeechSegment& segment : segments_) {
      const Tokens& tokens = segment.tokens;
      const bool ends_twice = tokens.size() > 2 && tokens[tokens.size() - 2] >= first_timestamp_;
      text.insert(text.end(), tokens.begin(), tokens.end() - (ends_twice ? 1 : 0));
    }
    text.erase(text.begin(), text.end() - std::clamp<int64_t>(position_limit(settings_) / 2 - 1, 0, std::ssize(text)));
    const Tokens& suppressed = settings_.suppress_tokens;
    if (settings_.prev_sot_token_id) {
      text.insert(text.begin(), *settings_.prev_sot_token_id);
    } else if (suppressed.size() >= 2) {
      text.insert(text.begin(), suppressed[suppressed.size() - 2]);
    }
    return text;
  }

  const Settings& settings_;
  int64_t first_timestamp_;
  Row next_;
  int64_t frames_;
  int64_t seek_ = 0;
  std::vector<SpeechSegment> segments_;
};

// A mask counts only for several rows of long sound. Otherwise the model hears the padding too.
Sizes frames_of_rows(const GenerationRequest& request, const Settings& settings) {
  const int64_t frames = frames_of(request.input);
  Sizes counts(request.input.shape()[0], frames);
  if (counts.size() == 1 || frames <= settings.window_frames) return counts;
  const std::vector<Sizes> masks =
      request.attention_mask.defined() ? token_rows(request.attention_mask, "attention_mask") : std::vector<Sizes>();
  require<InputError>(masks.size() == counts.size() && std::ssize(masks[0]) == frames,
                      "Several rows of long sound need an attention_mask of the shape [{}, {}].", counts.size(),
                      frames);
  for (size_t i = 0; i < counts.size(); ++i) counts[i] -= std::ranges::count(masks[i], 0);
  return counts;
}

// Shows the callback the tokens of the segments from `first` on. If it ends the row, those after that are dropped.
void report(const SearchContext& context, int64_t row, Transcript& transcript, size_t first) {
  std::vector<SpeechSegment>& segments = transcript.segments();
  for (size_t i = first; i < segments.size(); ++i) {
    for (size_t count = 1; count <= segments[i].tokens.size(); ++count) {
      if (!context.callback(row, segments[i].tokens[count - 1])) continue;
      segments[i].tokens.resize(count);
      segments.resize(i + 1);
      return transcript.stop();
    }
  }
}

}  // namespace

bool wants_timestamps(const GenerationRequest& request, const Settings& settings) {
  const bool is_long = frames_of(request.input) > settings.window_frames;
  const bool wants = settings.return_timestamps.value_or(is_long);
  require<InputError>(wants || !is_long, "Sound of more than {} frames needs return_timestamps=True.",
                      settings.window_frames);
  require<InputError>(!wants || settings.no_timestamps_token_id,
                      "Timestamps need a no_timestamps_token_id, which the model's generation configuration lacks.");
  return wants;
}

std::vector<Row> speech_rows(const GenerationRequest& request, const Settings& settings) {
  const int64_t frames = std::min(frames_of(request.input), settings.window_frames);
  const int64_t batch = request.input.shape()[0];
  require<InputError>(settings.language.size() <= 1 || std::ssize(settings.language) == batch,
                      "language has {} entries, but the input has {} rows.", settings.language.size(), batch);
  const bool is_given = request.decoder_input_ids.defined();
  const std::vector<Tokens> prompts =
      is_given ? given_decoder_prompts(request, settings, batch) : std::vector<Tokens>();
  std::vector<Row> rows(batch);
  for (int64_t i = 0; i < batch; ++i) {
    Row& row = rows[i];
    row.index = i;
    row.source = window_of(request.input, i, 0, frames, settings.window_frames);
    if (is_given) {
      row.prompt = prompts[i];
    } else {
      set_own_prompt(row, settings);
    }
    set_most_new(row, settings);
  }
  return rows;
}

std::vector<std::vector<SpeechSegment>> transcribe(Predictor& predictor, const SearchContext& context,
                                                   const GenerationRequest& request) {
  const Sizes frames = frames_of_rows(request, context.settings);
  std::vector<Transcript> transcripts;
  for (const Row& row : speech_rows(request, context.settings))
    transcripts.emplace_back(context.settings, row, frames[row.index]);
  // The end of a window is heard again in the next, so its tokens are not final yet.
  const SearchContext unreported{context.settings, context.stop_strings, [](int64_t, int64_t) { return false; }};
  while (!std::ranges::all_of(transcripts, &Transcript::is_done)) {
    std::vector<Row> rows;
    for (const Transcript& transcript : transcripts) {
      if (!transcript.is_done()) rows.push_back(transcript.next_window(request.input));
    }
    continue_rows(predictor, unreported, rows);
    for (const Row& row : rows) {
      Transcript& transcript = transcripts[row.index];
      const size_t known = transcript.segments().size();
      transcript.add(row);
      report(context, row.index, transcript, known);
    }
  }
  std::vector<std::vector<SpeechSegment>> segments;
  for (Transcript& transcript : transcripts) segments.push_back(std::move(transcript.segments()));
  return segments;
}

}  // namespace kiln::generation
