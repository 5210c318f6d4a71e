#include "generate/prompts.h"

#include <algorithm>

#include "core/elements.h"
#include "core/format.h"
#include "generate/tensors.h"

namespace kiln::generation {
namespace {

constexpr int64_t kUsualNewTokens = 50;

Tensor with_batch(const Tensor& tokens, std::string_view name) {
  require<InputError>((tokens.rank() == 1 || tokens.rank() == 2) && tokens.size() > 0 && !is_floating(tokens.dtype()),
                      "{} must be whole numbers as [length] or [batch, length], with at least one, but is {}{}.", name,
                      tokens.dtype(), tokens.shape());
  return converted(tokens, DType::Int64).reshaped({tokens.size() / tokens.shape().back(), tokens.shape().back()});
}

// For the first two axes of `input`.
std::vector<Sizes> masks_for(const Tensor& input, const Tensor& attention_mask) {
  const Sizes shape(input.shape().begin(), input.shape().begin() + 2);
  if (!attention_mask.defined()) return {static_cast<size_t>(shape[0]), Sizes(shape[1], 1)};
  std::vector<Sizes> masks = token_rows(attention_mask, "attention_mask");
  const auto is_empty = [&](const Sizes& mask) { return std::ranges::count(mask, 0) == shape[1]; };
  require<InputError>(Sizes{std::ssize(masks), std::ssize(masks[0])} == shape && std::ranges::none_of(masks, is_empty),
                      "attention_mask must have the shape {}, and keep something of each row.", shape);
  return masks;
}

Tensor unpadded(const Tensor& row, const Sizes& mask) {
  Sizes shape = row.shape();
  shape[0] -= std::ranges::count(mask, 0);
  shape.insert(shape.begin(), 1);
  Tensor kept = Tensor::empty(row.dtype(), shape);
  const int64_t bytes = row.byte_size() / std::ssize(mask);
  std::byte* to = kept.bytes();
  for (int64_t i = 0; i < std::ssize(mask); ++i) {
    if (mask[i] != 0) to = std::copy_n(row.bytes() + i * bytes, bytes, to);
  }
  return kept;
}

}  // namespace

std::vector<Tokens> token_rows(const Tensor& tensor, std::string_view name) {
  const Tensor batch = with_batch(tensor, name);
  std::vector<Tokens> rows;
  for (int64_t i = 0; i < batch.shape()[0]; ++i) rows.push_back(elements_of<int64_t>(row_of(batch, i)));
  return rows;
}

int64_t most_new_tokens(const Settings& settings, std::optional<int64_t> max_length, int64_t prompt) {
  if (settings.max_new_tokens) return *settings.max_new_tokens;
  if (!max_length) return kUsualNewTokens;
  require<InputError>(*max_length > prompt, "The prompt has {} tokens, and max_length is {}. Give max_new_tokens.",
                      prompt, *max_length);
  return *max_length - prompt;
}

std::vector<Row> causal_rows(const GenerationRequest& request, const Settings& settings) {
  require<InputError>(!request.decoder_input_ids.defined(),
                      "decoder_input_ids applies only to an encoder-decoder model.");
  const Tensor input = with_batch(request.input, "input_ids");
  std::vector<Sizes> masks = masks_for(input, request.attention_mask);
  const std::optional<int64_t> padding = settings.pad_token_id;
  const bool infers_mask = !request.attention_mask.defined() && padding && !settings.is_end(*padding);
  std::vector<Row> rows(masks.size());
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    Row& row = rows[i];
    Sizes& mask = masks[i];
    row.index = i;
    row.given = row.source_tokens = elements_of<int64_t>(row_of(input, i));
    if (infers_mask && std::ranges::count(row.given, *padding) < std::ssize(mask))
      std::ranges::transform(row.given, mask.begin(), [&](int64_t token) { return token != *padding; });
    row.padding = std::ranges::find_if(mask, [](int64_t kept) { return kept != 0; }) - mask.begin();
    row.prompt = elements_of<int64_t>(unpadded(row_of(input, i), mask));
    row.most_new = most_new_tokens(settings, settings.max_length, std::ssize(row.given));
  }
  return rows;
}

std::vector<Tokens> given_decoder_prompts(const GenerationRequest& request, const Settings& settings, int64_t batch) {
  std::vector<Tokens> prompts = token_rows(request.decoder_input_ids, "decoder_input_ids");
  require<InputError>(prompts.size() == 1 || std::ssize(prompts) == batch,
                      "decoder_input_ids has {} rows, but the input has {}.", prompts.size(), batch);
  const int64_t start = settings.decoder_start_token_id;
  if (settings.adds_start_token && std::ranges::none_of(prompts, [&](const Tokens& row) { return row[0] == start; })) {
    for (Tokens& prompt : prompts) prompt.insert(prompt.begin(), start);
  }
  prompts.resize(batch, Tokens(prompts[0]));
  return prompts;
}

std::vector<Row> encoder_decoder_rows(const GenerationRequest& request, const Settings& settings) {
  const bool has_features = is_floating(request.input.dtype()) && request.input.rank() > 1 && request.input.size() > 0;
  const Tensor input = has_features ? request.input : with_batch(request.input, "input_ids");
  const std::vector<Sizes> masks = masks_for(input, request.attention_mask);
  const std::vector<Tokens> prompts = request.decoder_input_ids.defined()
                                          ? given_decoder_prompts(request, settings, std::ssize(masks))
                                          : std::vector(masks.size(), Tokens{settings.decoder_start_token_id});
  std::vector<Row> rows(masks.size());
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    Row& row = rows[i];
    row.index = i;
    row.given = row.prompt = prompts[i];
    row.source = unpadded(row_of(input, i), masks[i]);
    if (!has_features) row.source_tokens = elements_of<int64_t>(row_of(input, i));
    row.most_new = most_new_tokens(settings, settings.max_length, std::ssize(row.given));
  }
  return rows;
}

}  // namespace kiln::generation
