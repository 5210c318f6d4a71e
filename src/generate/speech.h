#pragma once

#include "generate/search.h"
#include "kiln/generate.h"

// Multitask speech models, such as Whisper. They read a window of features, and their prompt names language and task.
namespace kiln::generation {

/// Whether the result has timestamps: if the settings say so, or else if the features are longer than a window.
bool wants_timestamps(const GenerationRequest& request, const Settings& settings);

/// For the first window.
std::vector<Row> speech_rows(const GenerationRequest& request, const Settings& settings);

/// Each row's segments. Each window starts where the last whole segment of the one before it ended.
std::vector<std::vector<SpeechSegment>> transcribe(Predictor& predictor, const SearchContext& context,
                                                   const GenerationRequest& request);

}  // namespace kiln::generation
