// LSTM, GRU and plain recurrent layers.
#include "import/rules.h"

namespace kiln::aten {

Value slice_for_round(Value x, Value round) {
  const std::optional<double> number = uniform_value(round);
  return number ? squeeze(slice(x, 0, static_cast<int64_t>(*number), 1), {0}) : take(x, round, 0);
}

std::vector<Value> repeat_or_unroll(const Dim& rounds, std::vector<Value> operands, int64_t carried,
                                    const LoopStep& step) {
  constexpr int64_t kMostUnrolled = 512;
  if (!rounds.is_constant() || rounds == 0 || rounds.constant() > kMostUnrolled)
    return repeat(rounds, operands, carried, step);
  std::vector<std::vector<Value>> stacks;
  for (int64_t round = 0; round < rounds.constant(); ++round) {
    const std::vector<Value> results = step(scalar(operands[0].graph(), DType::Int64, Dim(round)), operands);
    std::copy_n(results.begin(), carried, operands.begin());
    stacks.resize(results.size() - carried);
    for (size_t i = 0; i < stacks.size(); ++i) stacks[i].push_back(unsqueeze(results[carried + i], 0));
  }
  operands.resize(carried);
  for (const std::vector<Value>& stack : stacks) operands.push_back(concat(stack, 0));
  return operands;
}

namespace {

enum class Cell : uint8_t { Lstm, Gru, Tanh, Relu };

// The new hidden state and then, for an LSTM, the new memory.
std::vector<Value> advance(Cell cell, Value from_input, Value from_hidden, std::span<const Value> state) {
  if (cell == Cell::Tanh) return {tanh(from_input + from_hidden)};
  if (cell == Cell::Relu) return {clamp(from_input + from_hidden, 0, std::numeric_limits<double>::infinity())};
  require<ShapeError>(state.size() == (cell == Cell::Lstm ? 2 : 1), "its state has {} parts", state.size());
  const Dim width = state.back().size(-1);
  const auto part = [&](Value x, int64_t index) { return slice(x, -1, width * index, width); };
  const auto gate = [&](int64_t index) { return part(from_input, index) + part(from_hidden, index); };
  if (cell == Cell::Gru) {
    const Value fresh = tanh(part(from_input, 2) + sigmoid(gate(0)) * part(from_hidden, 2));
    return {(state[0] - fresh) * sigmoid(gate(1)) + fresh};
  }
  const Value memory = sigmoid(gate(1)) * state.back() + sigmoid(gate(0)) * tanh(gate(2));
  return {sigmoid(gate(3)) * tanh(memory), memory};
}

// `weights` are those for the input and the hidden state, then any two biases, then any projection. One product
// takes the inputs of all the steps. Returns the last state, and then every step's hidden state.
std::vector<Value> run_layer(Cell cell, Value x, std::vector<Value> state, std::span<const Value> weights,
                             bool reversed) {
  const bool has_biases = weights.size() >= 4;
  const bool projects = weights.size() % 2 == 1;
  const int64_t carried = std::ssize(state);
  Value from_inputs = matmul(reversed ? along(Op::Flip, x, 0) : x, transpose(weights[0]));
  if (has_biases) from_inputs = from_inputs + weights[2];
  state.push_back(from_inputs);
  state.insert(state.end(), weights.begin(), weights.end());
  std::vector<Value> results =
      repeat_or_unroll(x.size(0), state, carried, [&](Value round, std::span<const Value> given) {
        const std::span<const Value> own = given.subspan(carried + 1);
        Value from_hidden = matmul(given[0], transpose(own[1]));
        if (has_biases) from_hidden = from_hidden + own[3];
        std::vector<Value> next =
            advance(cell, slice_for_round(given[carried], round), from_hidden, given.first(carried));
        if (projects) next[0] = matmul(next[0], transpose(own.back()));
        next.push_back(next[0]);
        return next;
      });
  if (reversed) results.back() = along(Op::Flip, results.back(), 0);
  return results;
}

template <Cell kCell>
Results recurrent(const AtenCall& call) {
  call.ignore({"has_biases"});  // the number of weights shows it
  const bool batch_first = call.flag_or("batch_first", false);
  const int64_t layers = call.integer("num_layers");
  const int64_t directions = call.flag_or("bidirectional", false) ? 2 : 1;
  const double probability = call.real("dropout") * (call.flag_or("train", false) ? 1 : 0);
  const std::vector<Value> initial = kCell == Cell::Lstm ? call.tensors("hx") : std::vector{call.tensor("hx")};
  const std::vector<Value> weights = call.tensors("params");
  require<ShapeError>(layers > 0 && layers <= std::ssize(weights) / (2 * directions), "it has too few weights");
  require<ShapeError>(!initial.empty(), "it has no first state");
  const size_t each = weights.size() / (layers * directions);
  Value x = batch_first ? transpose(call.self(), 0, 1) : call.self();
  std::vector<std::vector<Value>> last(initial.size());
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (layer > 0) x = dropout(call, x, probability, x.shape());
    std::vector<Value> outputs;
    for (int64_t index = layer * directions; index < (layer + 1) * directions; ++index) {
      std::vector<Value> state;
      for (Value stack : initial) state.push_back(squeeze(slice(stack, 0, index, 1), {0}));
      state = run_layer(kCell, x, state, std::span(weights).subspan(index * each, each), index % directions == 1);
      for (size_t i = 0; i < last.size(); ++i) last[i].push_back(unsqueeze(state[i], 0));
      outputs.push_back(state.back());
    }
    x = concat(outputs, -1);
  }
  std::vector results{batch_first ? transpose(x, 0, 1) : x};
  for (const std::vector<Value>& states : last) results.push_back(concat(states, 0));
  return results;
}

template <Cell kCell>
Results one_step(const AtenCall& call) {
  const std::vector<Value> state = kCell == Cell::Lstm ? call.tensors("hx") : std::vector{call.tensor("hx")};
  const auto layer = [&](Value x, std::string_view weight, std::string_view bias) {
    return matmul(x, transpose(call.tensor(weight))) + call.operand_or(bias, x.dtype(), 0);
  };
  return advance(kCell, layer(call.self(), "w_ih", "b_ih"), layer(state.at(0), "w_hh", "b_hh"), state);
}

// What an LSTM decomposes to on the CPU when no gradient is wanted. Its input always has the steps first.
Results onednn_lstm_layer(const AtenCall& call) {
  constexpr int64_t kLstm = 2;
  require<UnsupportedError>(call.integer("mode") == kLstm && call.integers("batch_sizes").empty(),
                            "it is not a plain LSTM");
  call.ignore({"hidden_size", "num_layers", "bidirectional", "batch_first", "train"});
  std::vector weights{call.tensor("weight0"), call.tensor("weight1"), call.tensor("weight2"), call.tensor("weight3")};
  weights.resize(call.flag_or("has_biases", true) ? 4 : 2);
  const auto rows = [&](std::string_view name) {
    return reshape(call.tensor(name), {call.self().size(1), weights[1].size(1)});
  };
  const std::vector<Value> results =
      run_layer(Cell::Lstm, call.self(), {rows("hx_"), rows("cx_")}, weights, call.flag_or("reverse", false));
  return {results[2], as_recorded(call, results[0], 1), as_recorded(call, results[1], 2), Value()};
}

constexpr ImportRule kRules[] = {
    {"lstm.input", recurrent<Cell::Lstm>},     {"gru.input", recurrent<Cell::Gru>},
    {"rnn_tanh.input", recurrent<Cell::Tanh>}, {"rnn_relu.input", recurrent<Cell::Relu>},
    {"lstm_cell", one_step<Cell::Lstm>},       {"gru_cell", one_step<Cell::Gru>},
    {"rnn_tanh_cell", one_step<Cell::Tanh>},   {"rnn_relu_cell", one_step<Cell::Relu>},
    {"mkldnn_rnn_layer", onednn_lstm_layer},
};

}  // namespace

Rules recurrent_rules() { return kRules; }

}  // namespace kiln::aten
