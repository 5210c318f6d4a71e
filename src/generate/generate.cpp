#include "kiln/generate.h"

#include <algorithm>
#include <random>

#include "generate/batching.h"
#include "generate/prompts.h"
#include "generate/speech.h"

namespace kiln {
namespace generation {
namespace {

int64_t fresh_seed() {
  std::random_device entropy;
  return static_cast<int64_t>(entropy()) << 30 ^ entropy();
}

Tensor padded(const std::vector<Tokens>& rows, const Settings& settings) {
  const int64_t padding = settings.pad_token_id.value_or(settings.eos_token_id.empty() ? 0 : settings.eos_token_id[0]);
  const int64_t length = std::ssize(*std::ranges::max_element(rows, {}, std::ranges::size));
  Tensor table = Tensor::empty(DType::Int64, {std::ssize(rows), length});
  std::fill_n(table.data<int64_t>(), table.size(), padding);
  for (int64_t i = 0; i < std::ssize(rows); ++i) std::ranges::copy(rows[i], table.data<int64_t>() + i * length);
  return table;
}

Generation generation_of(std::vector<Row>& rows, const Settings& settings) {
  Generation result;
  std::vector<Tokens> whole;
  for (Row& row : rows) {
    whole.push_back(std::move(row.given));
    whole.back().insert(whole.back().end(), row.added.begin(), row.added.end());
    result.new_tokens.push_back(std::move(row.added));
  }
  result.sequences = padded(whole, settings);
  return result;
}

Generation generation_of(std::vector<std::vector<SpeechSegment>> segments, const Settings& settings) {
  Generation result{.segments = std::move(segments)};
  for (const std::vector<SpeechSegment>& row : result.segments) {
    Tokens& tokens = result.new_tokens.emplace_back();
    for (const SpeechSegment& segment : row) tokens.insert(tokens.end(), segment.tokens.begin(), segment.tokens.end());
  }
  result.sequences = padded(result.new_tokens, settings);
  return result;
}

Generation generate_with(const LanguageModel& program, const GenerationRequest& request) {
  Settings settings = settings_for(program.metadata(), request.options);
  if (settings.do_sample && !settings.seed) settings.seed = fresh_seed();
  const StopStrings stop_strings(settings.stop_strings, program.metadata());
  const SearchContext context{settings, stop_strings, [&](int64_t row, int64_t token) {
                                return request.callback && request.callback(row, token);
                              }};
  std::unique_ptr<Predictor> predictor = cached_predictor(program, settings);
  if (!predictor) predictor = forward_predictor(program, settings);
  const bool has_encoder = predictor->capacity().has_encoder;
  const bool is_speech = has_encoder && settings.window_frames > 0;
  settings.return_timestamps = is_speech && wants_timestamps(request, settings);

  const auto lock = program.lock_for_generation();
  if (*settings.return_timestamps) return generation_of(transcribe(*predictor, context, request), settings);
  const auto rows_of = is_speech ? speech_rows : (has_encoder ? encoder_decoder_rows : causal_rows);
  std::vector<Row> rows = rows_of(request, settings);
  continue_rows(*predictor, context, rows);
  return generation_of(rows, settings);
}

}  // namespace
}  // namespace generation

Generation generate(const Program& program, const GenerationRequest& request) {
  return generation::generate_with(generation::LanguageModel(program), request);
}

Generation generate(const ExternalProgram& program, const GenerationRequest& request) {
  return generation::generate_with(generation::LanguageModel(program), request);
}

}  // namespace kiln
