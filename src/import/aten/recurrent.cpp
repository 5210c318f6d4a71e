// LSTM, GRU and plain recurrent layers.
#include "import/rules.h"
#include "ir/recurrence.h"

namespace kiln::aten {
namespace {

// `weights` are those for the input and the hidden state, then any two biases, then any projection. One product
// takes the inputs of all the steps. Returns the last state, and then every step's hidden state.
std::vector<Value> run_layer(Cell cell, Value x, std::span<const Value> state, std::span<const Value> weights,
                             bool reversed) {
  const bool has_biases = weights.size() >= 4;
  Value from_inputs = matmul(reversed ? along(Op::Flip, x, 0) : x, transpose(weights[0]));
  if (has_biases) from_inputs = from_inputs + weights[2];
  const Value bias = has_biases ? weights[3] : full(x.graph(), {weights[1].dtype(), {weights[1].size(0)}}, 0);
  std::vector<Value> results = weights.size() % 2 == 1
                                   ? projected_recurrence(cell, from_inputs, state, weights[1], bias, weights.back())
                                   : recurrence(cell, from_inputs, state, weights[1], bias);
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
  const std::vector<Value> results = run_layer(Cell::Lstm, call.self(), std::vector{rows("hx_"), rows("cx_")}, weights,
                                               call.flag_or("reverse", false));
  return {results[2], as_recorded(call, results[0], 1), as_recorded(call, results[1], 2), Value()};
}

constexpr ImportRule kRecurrentRules[] = {
    {"lstm.input", recurrent<Cell::Lstm>},     {"gru.input", recurrent<Cell::Gru>},
    {"rnn_tanh.input", recurrent<Cell::Tanh>}, {"rnn_relu.input", recurrent<Cell::Relu>},
    {"lstm_cell", one_step<Cell::Lstm>},       {"gru_cell", one_step<Cell::Gru>},
    {"rnn_tanh_cell", one_step<Cell::Tanh>},   {"rnn_relu_cell", one_step<Cell::Relu>},
    {"mkldnn_rnn_layer", onednn_lstm_layer},
};

}  // namespace

Rules recurrent_rules() { return kRecurrentRules; }

}  // namespace kiln::aten
