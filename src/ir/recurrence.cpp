#include "ir/recurrence.h"

#include <array>

#include "ir/builder.h"
#include "ir/expansions.h"
#include "ir/shape_rules.h"
#include "ir/unrolling.h"

namespace kiln {
namespace {

constexpr std::array<std::string_view, 4> kCellNames{"lstm", "gru", "tanh", "relu"};

Value entry_of(Value x, int64_t index) { return squeeze(slice(x, 0, index, 1), {0}); }

Value stacked(std::span<const Value> parts) {
  std::vector<Value> entries;
  for (Value part : parts) entries.push_back(unsqueeze(part, 0));
  return concat(entries, 0);
}

// `shared` is the inputs' products, the weights, the bias and any projection. Returns the last state, and then the
// first `kept` parts of every step's.
std::vector<Value> as_loop(Cell cell, std::span<const Value> state, const std::vector<Value>& shared, int64_t kept) {
  const int64_t carried = std::ssize(state);
  std::vector<Value> operands(state.begin(), state.end());
  operands.insert(operands.end(), shared.begin(), shared.end());
  return repeat_or_unroll(shared[0].size(0), operands, carried, [&](Value round, std::span<const Value> given) {
    const std::span<const Value> own = given.subspan(carried);
    const Value from_hidden = matmul(given[0], transpose(own[1])) + own[2];
    std::vector<Value> next = advance(cell, slice_for_round(own[0], round), from_hidden, given.first(carried));
    if (own.size() > 3) next[0] = matmul(next[0], transpose(own[3]));
    for (int64_t part = 0; part < kept; ++part) next.push_back(next[part]);
    return next;
  });
}

struct Retreat {
  std::vector<Value> gates;
  /// The old state's gradient, but for what comes through the hidden state's product.
  std::vector<Value> state;
};

// The way back through `advance`.
Retreat retreat(Cell cell, Value from_input, Value from_hidden, std::span<const Value> before,
                std::span<const Value> after, std::span<const Value> incoming) {
  const Value dh = incoming[0];
  const Value nothing = full_like(dh, 0);
  if (cell == Cell::Tanh) return {{dh * (1 - after[0] * after[0])}, {nothing}};
  if (cell == Cell::Relu) return {{where(after[0] <= 0, 0, dh)}, {nothing}};
  const auto part = [&](Value x, int64_t index) { return slice(x, -1, dh.size(-1) * index, dh.size(-1)); };
  const auto gate = [&](int64_t index) { return part(from_input, index) + part(from_hidden, index); };
  const auto slope = [](Value open) { return open * (1 - open); };
  if (cell == Cell::Gru) {
    const Value reset = sigmoid(gate(0));
    const Value update = sigmoid(gate(1));
    const Value fresh = tanh(part(from_input, 2) + reset * part(from_hidden, 2));
    const Value d_fresh = dh * (1 - update) * (1 - fresh * fresh);
    return {{d_fresh * part(from_hidden, 2) * slope(reset), dh * (before[0] - fresh) * slope(update), d_fresh * reset,
             d_fresh},
            {dh * update}};
  }
  const Value input = sigmoid(gate(0));
  const Value forget = sigmoid(gate(1));
  const Value fresh = tanh(gate(2));
  const Value output = sigmoid(gate(3));
  const Value squashed = tanh(after[1]);
  const Value dc = incoming[1] + dh * output * (1 - squashed * squashed);
  return {{dc * fresh * slope(input), dc * before[1] * slope(forget), dc * input * (1 - fresh * fresh),
           dh * squashed * slope(output)},
          {nothing, dc * forget}};
}

// The type of the states that go with these inputs' products and weights.
Type states_type(const Signature& node, size_t weights) {
  const Cell cell = cell_in(node.attributes);
  rules::expect(node[0].rank() == 3 && node[weights].rank() == 2, "it needs a sequence of batches, and a matrix");
  const Dim& width = node[weights].shape[1];
  rules::expect_shape({node[0].shape[2], node[weights].shape[0]}, Shape(2, width * gate_count(cell)));
  return {rules::common_floating_dtype(node), {state_count(cell), node[0].shape[0] + 1, node[0].shape[1], width}};
}

}  // namespace

Cell cell_in(const Attributes& attributes) {
  const auto* const found = std::ranges::find(kCellNames, attributes.text("cell"));
  rules::expect(found != kCellNames.end(), "its cell is unknown");
  return static_cast<Cell>(found - kCellNames.begin());
}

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

Value states_from(Value states, int64_t part, const Dim& first, const Dim& count) {
  return slice(entry_of(states, part), 0, first, count);
}

std::vector<Value> recurrence(Cell cell, Value from_inputs, std::span<const Value> state, Value weights, Value bias) {
  const Value states = weights.graph().add(Op::Recurrence, {from_inputs, stacked(state), weights, bias},
                                           {{"cell", std::string(kCellNames[static_cast<size_t>(cell)])}});
  const Dim steps = from_inputs.size(0);
  std::vector<Value> results;
  for (int64_t part = 0; part < state_count(cell); ++part)
    results.push_back(squeeze(states_from(states, part, steps, 1), {0}));
  results.push_back(states_from(states, 0, 1, steps));
  return results;
}

std::vector<Value> projected_recurrence(Cell cell, Value from_inputs, std::span<const Value> state, Value weights,
                                        Value bias, Value projection) {
  return as_loop(cell, state, {from_inputs, weights, bias, projection}, 1);
}

Type rules::recurrence(const Signature& node) {
  Type states = states_type(node, 2);
  expect_shape(node[1].shape, {states.shape[0], states.shape[2], states.shape[3]});
  expect_shape(node[3].shape, {node[0].shape[2]});
  return states;
}

Type rules::recurrence_grad(const Signature& node) {
  const Type states = states_type(node, 3);
  expect_shape(node[1].shape, node[0].shape);
  expect_shape(node[2].shape, states.shape);
  expect_shape(node[4].shape, states.shape);
  return {states.dtype,
          {states.shape[1], states.shape[2], states.shape[3] * gate_gradient_count(cell_in(node.attributes))}};
}

Value expansions::recurrence(std::span<const Value> operands, const Attributes& attributes) {
  const Cell cell = cell_in(attributes);
  const int64_t parts = state_count(cell);
  std::vector<Value> state;
  for (int64_t part = 0; part < parts; ++part) state.push_back(entry_of(operands[1], part));
  const std::vector<Value> results = as_loop(cell, state, {operands[0], operands[2], operands[3]}, parts);
  for (int64_t part = 0; part < parts; ++part)
    state[part] = concat({unsqueeze(state[part], 0), results[parts + part]}, 0);
  return stacked(state);
}

Value expansions::recurrence_grad(std::span<const Value> operands, const Attributes& attributes) {
  const Cell cell = cell_in(attributes);
  const int64_t parts = state_count(cell);
  const Dim steps = operands[0].size(0);
  const Type row{operands[2].dtype(), operands[2].shape().without_first(2)};
  // The carried gradients, the weights, and then sequences from their last step to their first.
  std::vector<Value> given(parts, full(operands[0].graph(), row, 0));
  given.push_back(operands[3]);
  const auto add_sequence = [&](Value sequence) { given.push_back(along(Op::Flip, sequence, 0)); };
  add_sequence(operands[0]);
  add_sequence(operands[1]);
  for (const auto& [of, first] : {std::pair{2, 0}, {2, 1}, {4, 1}}) {
    for (int64_t part = 0; part < parts; ++part) add_sequence(states_from(operands[of], part, first, steps));
  }
  std::vector<Value> results = repeat_or_unroll(steps, given, parts, [&](Value round, std::span<const Value> all) {
    std::vector<Value> now;
    for (Value sequence : all.subspan(parts + 1)) now.push_back(slice_for_round(sequence, round));
    const auto group = [&](int64_t number) { return std::span(now).subspan(2 + number * parts, parts); };
    for (int64_t part = 0; part < parts; ++part) group(2)[part] = group(2)[part] + all[part];
    auto [gates, state] = retreat(cell, now[0], now[1], group(0), group(1), group(2));
    const Value joined = concat(gates, -1);
    state[0] = state[0] + matmul(slice(joined, -1, 0, all[parts].size(0)), all[parts]);
    state.push_back(joined);
    return state;
  });
  const Value gates = along(Op::Flip, results.back(), 0);
  results.pop_back();
  results.resize(gate_gradient_count(cell), given[0]);
  return concat({gates, unsqueeze(concat(results, -1), 0)}, 0);
}

}  // namespace kiln
