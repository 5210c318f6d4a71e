#pragma once

#include "core/cell.h"
#include "ir/graph.h"

// Recurrent layers. `from_inputs` is the input's product for every step, as [steps, batch, gates * width], and the
// weights and bias are those of the hidden state's product.
namespace kiln {

Cell cell_in(const Attributes& attributes);

/// One step, from the two products to the parts of the new state.
std::vector<Value> advance(Cell cell, Value from_input, Value from_hidden, std::span<const Value> state);

/// The parts of the last state, and then every step's hidden state.
std::vector<Value> recurrence(Cell cell, Value from_inputs, std::span<const Value> state, Value weights, Value bias);
/// The same as a loop, in which each hidden state goes through one more product.
std::vector<Value> projected_recurrence(Cell cell, Value from_inputs, std::span<const Value> state, Value weights,
                                        Value bias, Value projection);

/// Of the result of a `recurrence` node: one part of the state, as it is at `count` times from `first` on.
Value states_from(Value states, int64_t part, const Dim& first, const Dim& count);

}  // namespace kiln
