#pragma once

#include "generate/settings.h"

namespace kiln::generation {

/// One sequence to continue.
struct Row {
  /// Its place in the caller's batch.
  int64_t index = 0;
  /// The prompt as it was given, how much padding that starts with, and the prompt with no padding.
  Tokens given;
  int64_t padding = 0;
  Tokens prompt;
  /// The encoder's input with a batch of one and no padding, if there is an encoder.
  Tensor source;
  /// The encoder's tokens as they were given, or else the prompt.
  Tokens source_tokens;
  int64_t most_new = 0;
  /// Whether the prompt's second token stands in for a language that is yet to be detected.
  bool detects_language = false;
  /// Tells apart the random numbers of one row's windows of sound.
  int64_t window = 0;

  Tokens added;
};

}  // namespace kiln::generation
