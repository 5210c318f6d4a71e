// Scores through the methods that Kiln adds to a Hugging Face model, which docs/generation.md describes.
#include <algorithm>
#include <numeric>
#include <utility>

#include "core/format.h"
#include "generate/cells.h"
#include "generate/encodings.h"
#include "generate/tensors.h"

namespace kiln::generation {
namespace {

using Turn = LanguageModel::Turn;
using Histories = std::span<History* const>;

// As `position`, it tells `decode` to go by the last `arrange`.
constexpr int64_t kArranged = INT32_MIN;

// Some tokens of a history that one row of a call reads.
struct Piece {
  History* history;
  int64_t first;
  int64_t target_slot;
};

Sizes first_cells(size_t count) {
  Sizes cells(count);
  std::iota(cells.begin(), cells.end(), 0);
  return cells;
}

int64_t fixed_size(const std::vector<TensorSpec>& specs, size_t index, size_t axis) {
  const bool exists = index < specs.size() && axis < specs[index].shape.size() && specs[index].shape[axis].max > 0;
  require<InputError>(exists, "The program has methods named as those for a KV cache, but with other shapes.");
  return *specs[index].shape[axis].max;
}

class CachedPredictor final : public Predictor {
 public:
  CachedPredictor(const LanguageModel& program, const std::vector<MethodSpec>& methods, const Settings& settings)
      : program_(program),
        thresholds_(settings.rope_thresholds),
        is_recurrent_(method_named(methods, "decode_step") != nullptr) {
    const int64_t length = fixed_size(method_named(methods, "cached_tokens")->outputs, 0, 0);
    const std::vector<TensorSpec>& decoded = method_named(methods, "decode")->inputs;
    if (!decoded.empty() && decoded[0].shape.size() == 2)
      chunk_ = std::clamp<int64_t>(decoded[0].shape[1].max.value_or(kMostAtOnce), 1, kMostAtOnce);
    capacity_.length = length;
    capacity_.length_text =
        settings.position_limit && length >= *settings.position_limit
            ? message("the model reads no more than its limit of {} tokens. Shorten the prompt", length)
            : message("the cache would be full at its limit of {}. Compile with a larger cache_length", length);
    if (const MethodSpec* encode = method_named(methods, "encode"); encode && encode->inputs.size() == 1) {
      encodings_.emplace(program, encode->inputs[0].dtype);
      capacity_.has_encoder = true;
      capacity_.pads_sources = !encode->outputs.empty() && encode->outputs.back().dtype == DType::Bool;
    }
    if (const MethodSpec* arrange = method_named(methods, "arrange")) {
      capacity_.rows = fixed_size(arrange->inputs, 2, 0);
      capacity_.cells = fixed_size(arrange->inputs, 2, 1);
      require<InputError>(capacity_.cells >= length, "arrange() takes fewer cells than the cache has tokens.");
      capacity_.drafts = is_recurrent_ || encodings_ ? 0 : capacity_.rows - 1;
    }
  }

  std::vector<Tensor> score(Histories histories) override {
    if (encodings_) encodings_->keep_for(histories);
    const Turn turn(program_);
    if (turn.state_version() != version_) forget(histories);
    std::vector<Tensor> scores = score_in(turn, histories);
    version_ = turn.state_version();
    return scores;
  }

  // Each token is a row of its own that sees the ones before it, so each gets scores.
  std::vector<Tensor> score_draft(History& history, const Tokens& draft) override {
    {
      const Turn turn(program_);
      const int64_t last = std::ssize(history.tokens) - 1;
      if (holds_one_text_ && reusable(turn, history) == last) {
        History longer = history;
        longer.tokens.insert(longer.tokens.end(), draft.begin(), draft.end());
        longer.cells = first_cells(longer.tokens.size());
        std::vector<Piece> pieces;
        for (int64_t first = last; first < std::ssize(longer.tokens); ++first) pieces.push_back({&longer, first, 0});
        std::vector<Tensor> scores = read_pieces(turn, pieces, 1, true);
        version_ = turn.state_version();
        return scores;
      }
    }
    return Predictor::score_draft(history, draft);
  }

 private:
  void forget(Histories histories) {
    for (History* history : histories) history->cells.clear();
    text_source_ = {};
  }

  std::vector<Tensor> score_in(const Turn& turn, Histories histories) {
    const bool is_alone = histories.size() == 1 && (holds_one_text_ || histories[0]->cells.empty());
    if (!is_alone && capacity_.rows > 1 && std::ssize(histories) <= capacity_.rows) {
      if (std::vector<Tensor> scores = score_together(turn, histories); !scores.empty()) return scores;
    }
    std::vector<Tensor> scores;
    for (History* history : histories) {
      scores.push_back(score_alone(turn, *history));
      history->cells = first_cells(histories.size() == 1 ? history->tokens.size() : 0);
      history->slot = 0;
    }
    return scores;
  }

  std::vector<Tensor> decode(const Turn& turn, const Tokens& tokens, int64_t position, Histories rows) {
    const int64_t length = std::ssize(tokens) / std::ssize(rows);
    std::vector inputs{vector_of(tokens).reshaped({std::ssize(rows), length}), scalar_of(position)};
    if (encodings_) std::ranges::copy(encodings_->batch_for(rows), std::back_inserter(inputs));
    const std::vector<Tensor> results = turn.run(is_recurrent_ && length == 1 ? "decode_step" : "decode", inputs);
    require<InputError>(!results.empty() && results[0].rank() == 2 && results[0].shape()[0] == std::ssize(rows),
                        "decode() must give scores as [batch, vocabulary].");
    const Tensor all = converted(results[0], DType::Float32);
    std::vector<Tensor> scores;
    for (int64_t row = 0; row < std::ssize(rows); ++row) scores.push_back(row_of(all, row));
    return scores;
  }

  int64_t last_threshold(int64_t length) const {
    int64_t last = 0;
    for (const int64_t threshold : thresholds_) last = threshold < length ? std::max(last, threshold) : last;
    return last;
  }

  // How many of its tokens the cache holds from its first cell on. The last is always read, for its scores.
  int64_t reusable(const Turn& turn, const History& history) const {
    if (history.source.bytes() != text_source_.bytes()) return 0;
    const Tensor record = converted(turn.run("cached_tokens", {})[0], DType::Int64);
    const int64_t* held = record.data<int64_t>();
    const int64_t count = std::find(held, held + record.size(), -1) - held;
    if (last_threshold(count) != last_threshold(std::ssize(history.tokens))) return 0;
    const int64_t same =
        std::mismatch(held, held + count, history.tokens.begin(), history.tokens.end() - 1).first - held;
    return is_recurrent_ && same < count ? 0 : same;  // recurrent state cannot go back
  }

  Tensor score_alone(const Turn& turn, History& history) {
    const Tokens& tokens = history.tokens;
    Tensor scores;
    for (int64_t first = reusable(turn, history), end = 0; first < std::ssize(tokens); first = end) {
      // The model goes by a chunk's last position, so each must end past the threshold.
      end = std::min(std::max(first + chunk_, last_threshold(std::ssize(tokens)) + 1), std::ssize(tokens));
      scores = decode(turn, {tokens.begin() + first, tokens.begin() + end}, first, std::array{&history})[0];
    }
    text_source_ = history.source;
    holds_one_text_ = true;
    return scores;
  }

  // Rows with as many tokens to read share a call. Gives nothing if the cache cannot hold them all.
  std::vector<Tensor> score_together(const Turn& turn, Histories histories) {
    const Sizes slots = assign_slots(histories);
    std::map<int64_t, std::vector<size_t>> by_unread;
    for (size_t i = 0; i < histories.size(); ++i)
      by_unread[std::ssize(histories[i]->tokens) - std::ssize(histories[i]->cells)].push_back(i);
    if (!assign_cells(histories, capacity_.cells)) return {};
    holds_one_text_ = false;
    std::vector<Tensor> scores(histories.size());
    for (const auto& [unread, members] : by_unread) {
      const size_t at_once = std::max<int64_t>(kMostAtOnce / unread, 1);
      for (size_t done = 0; done < members.size(); done += at_once) {
        const auto group = std::span(members).subspan(done, std::min(at_once, members.size() - done));
        for (int64_t left = unread; left > 0; left -= kMostAtOnce) {
          std::vector<Piece> pieces;
          for (const size_t i : group)
            pieces.push_back({histories[i], std::ssize(histories[i]->tokens) - left, slots[i]});
          const std::vector<Tensor> read = read_pieces(turn, pieces, std::min(left, kMostAtOnce), false);
          for (size_t row = 0; row < group.size(); ++row) scores[group[row]] = read[row];
        }
      }
    }
    return scores;
  }

  std::vector<Tensor> read_pieces(const Turn& turn, const std::vector<Piece>& pieces, int64_t length,
                                  bool is_one_text) {
    const Tensor positions = Tensor::zeros(DType::Int64, {capacity_.cells});
    const Tensor visible = Tensor::zeros(DType::Bool, {std::ssize(pieces), capacity_.cells});
    Tokens tokens;
    Sizes cells;
    Sizes slots;
    std::vector<History*> rows;
    for (const auto& [history, first, target_slot] : pieces) {
      auto* sees = visible.data<uint8_t>() + std::ssize(rows) * capacity_.cells;
      for (int64_t position = 0; position < first + length; ++position) {
        positions.data<int64_t>()[history->cells[position]] = position;
        sees[history->cells[position]] = 1;
      }
      std::copy_n(history->tokens.begin() + first, length, std::back_inserter(tokens));
      std::copy_n(history->cells.begin() + first, length, std::back_inserter(cells));
      slots.insert(slots.end(), {std::exchange(history->slot, target_slot), target_slot});
      rows.push_back(history);
    }
    turn.run("arrange",
             std::array{vector_of(cells), positions, visible, vector_of(slots).reshaped({std::ssize(rows), 2}),
                        converted(scalar_of(is_one_text ? 1 : 0), DType::Bool)});
    return decode(turn, tokens, kArranged, rows);
  }

  LanguageModel program_;
  Sizes thresholds_;
  bool is_recurrent_;
  /// The most tokens of one text that a call reads.
  int64_t chunk_ = kMostAtOnce;
  std::optional<Encodings> encodings_;
  /// The state's version after the last step. Another means that someone else has used the cache since.
  uint64_t version_ = 0;
  /// Whether the cache holds one text from its first cell on, and the source that the text was read with.
  bool holds_one_text_ = true;
  Tensor text_source_;
};

}  // namespace

std::unique_ptr<Predictor> cached_predictor(const LanguageModel& program, const Settings& settings) {
  const std::vector<MethodSpec> methods = program.methods();
  if (!method_named(methods, "decode") || !method_named(methods, "cached_tokens")) return nullptr;
  return std::make_unique<CachedPredictor>(program, methods, settings);
}

}  // namespace kiln::generation
