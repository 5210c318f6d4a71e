#pragma once

#include <span>

#include "generate/settings.h"

namespace kiln::generation {

/// The first with the highest score. Throws if a score is NaN, or the highest is not finite.
int64_t best_token(std::span<const float> scores);

/// The `count` with the highest scores, best first, leaving out those that cannot be chosen.
Tokens best_tokens(std::span<const float> scores, int64_t count);

float log_sum_exp(std::span<const float> scores);
void log_softmax(std::span<float> scores);

/// Draws a token as the settings say. `uniform` is from [0, 1).
int64_t sample(std::span<const float> scores, const Settings& settings, double uniform);

}  // namespace kiln::generation
