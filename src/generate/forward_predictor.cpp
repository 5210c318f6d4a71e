// Scores through a `forward` whose inputs are known by their names: tokens, and perhaps their positions and a mask.
#include <algorithm>
#include <numeric>

#include "core/elements.h"
#include "core/format.h"
#include "generate/predictor.h"
#include "generate/tensors.h"

namespace kiln::generation {
namespace {

using Text = std::span<const int64_t>;

bool is_index(DType dtype) { return dtype == DType::Int32 || dtype == DType::Int64; }

std::optional<size_t> place_of(const std::vector<TensorSpec>& specs, std::string_view name) {
  const auto found = std::ranges::find(specs, name, &TensorSpec::name);
  return found == specs.end() ? std::nullopt : std::optional<size_t>(found - specs.begin());
}

Tensor repeated(const Tensor& row, int64_t count) {
  Sizes shape = row.shape();
  shape.insert(shape.begin(), count);
  return Tensor::gather(row.dtype(), {count, row.size()}, {0, 1}, row.bytes()).reshaped(shape);
}

// With no cache, each step reads every token again. Padding at the end cannot change a causal model's scores.
class Recomputing : public Predictor {
 public:
  Recomputing(LanguageModel program, MethodSpec method) : program_(std::move(program)), method_(std::move(method)) {
    const std::vector<TensorSpec>& inputs = method_.inputs;
    const std::vector<TensorSpec>& outputs = method_.outputs;
    const std::optional<size_t> decoder = place_of(inputs, "decoder_input_ids");
    capacity_.has_encoder = decoder.has_value();
    tokens_ = decoder.value_or(place_of(inputs, "input_ids").value_or(0));
    require<InputError>(!inputs.empty() && is_index(inputs[tokens_].dtype) && !inputs[tokens_].shape.empty(),
                        "generate() needs a model that takes tokens, but this one takes: {}.", taken());
    const std::optional<size_t> logits = place_of(outputs, "logits");
    logits_ = logits.value_or(0);
    require<InputError>(!outputs.empty() && is_floating(outputs[logits_].dtype) && !outputs[logits_].shape.empty() &&
                            !outputs[logits_].name.ends_with("state"),
                        "generate() needs a model whose first result, or the one named 'logits', scores tokens.");
    require<InputError>(inputs[tokens_].name != "input_ids" || !logits ||
                            outputs[logits_].shape.size() == inputs[tokens_].shape.size() + 1,
                        "generate() needs a language model, but this one gives no score for each position.");
    capacity_.length = longest_call();
    capacity_.length_text =
        message("the program takes at most {}. Compile it with a wider range in dynamic_shapes", capacity_.length);
  }

  void begin(const Tensor& source) override { source_ = source.defined() ? row_of(source, 0) : source; }

  std::vector<Tensor> score(std::span<History* const> histories) override {
    std::vector<Tensor> scores;
    for (const History* history : histories) scores.push_back(score_one(history->tokens));
    return scores;
  }

 protected:
  int64_t longest_call() const { return method_.inputs[tokens_].shape.back().max.value_or(INT64_MAX); }

  virtual Tensor score_one(const Tokens& tokens) {
    Tokens padded = tokens;
    padded.resize(std::max(std::ssize(tokens), method_.inputs[tokens_].shape.back().min));
    return run(padded, 0, std::ssize(tokens) - 1);
  }

  /// The scores after `tokens[wanted]`, where the tokens stand from the position `start` on.
  Tensor run(Text tokens, int64_t start, int64_t wanted) const {
    std::vector<Tensor> inputs;
    for (size_t i = 0; i < method_.inputs.size(); ++i) {
      const TensorSpec& spec = method_.inputs[i];
      const Tensor row = converted(input_for(i, tokens, start), spec.dtype);
      const bool has_batch = std::ssize(spec.shape) > row.rank();
      inputs.push_back(has_batch ? repeated(row, std::max<int64_t>(spec.shape[0].min, 1)) : row);
    }
    Tensor logits = program_.run("forward", inputs)[logits_];
    require<InputError>(logits.size() > 0, "The model gives no scores.");
    if (method_.inputs[tokens_].shape.size() > 1 && logits.rank() > 1) logits = row_of(logits, 0);
    const int64_t count = logits.size() / logits.shape().back();
    const bool scores_each = count == std::ssize(tokens);
    require<InputError>(scores_each || wanted == std::ssize(tokens) - 1,
                        "This model scores only its last position, so it needs {} tokens or more.", tokens.size());
    const Tensor scores = row_of(logits.reshaped({count, logits.shape().back()}), scores_each ? wanted : count - 1);
    return converted(scores, DType::Float32).clone();
  }

  LanguageModel& program() { return program_; }

 private:
  std::string taken() const {
    std::vector<std::string> names;
    for (const TensorSpec& spec : method_.inputs) names.push_back(message("{}: {}", spec.name, spec.dtype));
    return join(names, ", ");
  }

  // For one row, and with its axis of tokens only.
  Tensor input_for(size_t index, Text tokens, int64_t start) const {
    const TensorSpec& spec = method_.inputs[index];
    const int64_t end = start + std::ssize(tokens);
    if (index == tokens_) return vector_of(tokens);
    if (source_.defined() && !spec.name.starts_with("decoder_"))
      return index == 0 ? source_ : vector_of(Sizes(source_.shape()[0], 1));
    if (spec.name.ends_with("attention_mask") && !spec.shape.empty()) {
      Sizes mask(end, 1);
      mask.resize(std::max(end, spec.shape.back().min));
      return vector_of(mask);
    }
    if (spec.name == "token_type_ids") return vector_of(Sizes(tokens.size()));
    require<InputError>(spec.name.find("pos") != std::string::npos && is_index(spec.dtype),
                        "generate() cannot tell what to pass as '{}'. The model takes: {}.", spec.name, taken());
    if (spec.shape.empty()) return scalar_of(start);
    Sizes positions(std::min(std::ssize(tokens), spec.shape.back().max.value_or(INT64_MAX)));
    std::iota(positions.begin(), positions.end(), start);
    return vector_of(positions);
  }

  LanguageModel program_;
  MethodSpec method_;
  size_t tokens_;
  size_t logits_;
  Tensor source_;
};

// A model with state, which may be its own cache. Nothing says what that holds, so each row starts it afresh.
class Stateful final : public Recomputing {
 public:
  Stateful(const LanguageModel& program, const MethodSpec& method, const Sizes& thresholds)
      : Recomputing(program, method), threshold_(thresholds.empty() ? INT64_MAX : std::ranges::min(thresholds)) {
    capacity_.length = INT64_MAX;  // until it is known whether the state is a cache
  }

  void begin(const Tensor& source) override {
    Recomputing::begin(source);
    if (!is_cache_.has_value()) {
      is_cache_ = longest_call() == 1 || remembers();
      capacity_.length = *is_cache_ ? threshold_ : longest_call();
      if (*is_cache_) {
        capacity_.length_text =
            message("past {}, LongRoPE outdates the model's own cache. Compile it without that", threshold_);
      }
    }
    restart();
  }

 private:
  void restart() {
    program().reset_state();
    held_.clear();
  }

  // Whether it can go on from the last call, a token at a time. State may as well be a counter or a table.
  bool remembers() {
    const auto scores_after = [&](int64_t first) {
      restart();
      run(std::array{first}, 0, 0);
      return elements_of<float>(run(std::array{int64_t{1}}, 1, 0));
    };
    try {
      return scores_after(0) != scores_after(1);
    } catch (const InputError&) {
      return false;
    }
  }

  Tensor score_one(const Tokens& tokens) override {
    if (!*is_cache_) {
      restart();
      return Recomputing::score_one(tokens);
    }
    if (held_.size() >= tokens.size() || !std::equal(held_.begin(), held_.end(), tokens.begin())) restart();
    const int64_t at_once = std::min(longest_call(), kMostAtOnce);
    Tensor scores;
    for (int64_t start = std::ssize(held_); start < std::ssize(tokens); start += at_once) {
      const int64_t count = std::min(at_once, std::ssize(tokens) - start);
      scores = run(Text(tokens).subspan(start, count), start, count - 1);
    }
    held_ = tokens;
    return scores;
  }

  int64_t threshold_;
  std::optional<bool> is_cache_;
  Tokens held_;
};

}  // namespace

std::unique_ptr<Predictor> forward_predictor(const LanguageModel& program, const Settings& settings) {
  const std::vector<MethodSpec> methods = program.methods();
  const MethodSpec* forward = method_named(methods, "forward");
  require<InputError>(forward != nullptr, "generate() needs a program that has the method 'forward'.");
  if (program.has_state()) return std::make_unique<Stateful>(program, *forward, settings.rope_thresholds);
  return std::make_unique<Recomputing>(program, *forward);
}

}  // namespace kiln::generation
