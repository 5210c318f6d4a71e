#pragma once

#include <functional>

#include "kiln/program.h"

namespace kiln {

struct GenerationRequest {
  /// Tokens as [length] or [batch, length]. For an encoder-decoder model it is the encoder's input, which may be
  /// features with the batch first.
  Tensor input;
  /// Optional: zero where `input` is padding.
  Tensor attention_mask;
  /// Optional: how an encoder-decoder model's result starts.
  Tensor decoder_input_ids;
  /// A JSON object with options of `transformers.GenerationConfig` and "seed", such as {"max_new_tokens": 50}. Each
  /// takes the place of the model's own, and null takes that away.
  std::string options = "{}";
  /// Optional: is given each new token, on the calling thread. Returning true ends that row.
  std::function<bool(int64_t row, int64_t token)> callback;
};

/// A stretch of speech between two timestamps, which are in seconds.
struct SpeechSegment {
  double start;
  double end;
  Sizes tokens;
};

struct Generation {
  /// int64 [batch, length]: each row as it was given, its new tokens, and padding. With timestamps, only the new ones.
  Tensor sequences;
  std::vector<Sizes> new_tokens;
  /// For each row, if a speech model gave timestamps.
  std::vector<std::vector<SpeechSegment>> segments;
};

/// Continues each row with a language model. Earlier calls do not change the result, and calls on one program take
/// turns. A call that fails may have changed what the program's KV cache holds.
Generation generate(const Program& program, const GenerationRequest& request);

/// A model that another runtime runs, such as an exported file. Its owner keeps generations on it apart.
struct ExternalProgram {
  std::vector<MethodSpec> methods;
  std::map<std::string, std::string> metadata;
  /// Gives tensors that no later call changes.
  std::function<std::vector<Tensor>(const std::string& method, std::span<const Tensor> inputs)> run;
  /// Moves on whenever the state may have changed.
  std::function<uint64_t()> state_version;
  /// Empty if it has no state.
  std::function<void()> reset_state;
};

Generation generate(const ExternalProgram& program, const GenerationRequest& request);

}  // namespace kiln
