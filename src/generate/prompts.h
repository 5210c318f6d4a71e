#pragma once

#include "generate/row.h"
#include "kiln/generate.h"

// From a request to the rows that it continues.
namespace kiln::generation {

/// Rows of whole numbers from [length] or [batch, length]. `name` is for errors.
std::vector<Tokens> token_rows(const Tensor& tensor, std::string_view name);

/// With no mask, a padding token that is not also an end token is taken for padding.
std::vector<Row> causal_rows(const GenerationRequest& request, const Settings& settings);

std::vector<Row> encoder_decoder_rows(const GenerationRequest& request, const Settings& settings);

/// A prompt for each row from `decoder_input_ids`, which may give one for all.
std::vector<Tokens> given_decoder_prompts(const GenerationRequest& request, const Settings& settings, int64_t batch);

/// How many tokens may follow a prompt of this length, if the whole may be `max_length` long.
int64_t most_new_tokens(const Settings& settings, std::optional<int64_t> max_length, int64_t prompt);

}  // namespace kiln::generation
