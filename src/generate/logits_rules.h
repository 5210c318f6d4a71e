#pragma once

#include <span>

#include "generate/row.h"

namespace kiln::generation {

/// Applies the penalties, bans and forced tokens that the settings ask for, to the scores of the token after `added`.
/// They come in the order that `transformers` has, and count a row's padding where it does.
void apply_rules(const Settings& settings, const Row& row, std::span<const int64_t> added, std::span<float> scores);

}  // namespace kiln::generation
