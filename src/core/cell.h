#pragma once

#include <cstdint>

namespace kiln {

/// The kinds of recurrent layer. Their gates are in PyTorch's order.
enum class Cell : uint8_t { Lstm, Gru, Tanh, Relu };

[[gnu::always_inline]] constexpr int64_t gate_count(Cell cell) {
  return cell == Cell::Lstm ? 4 : (cell == Cell::Gru ? 3 : 1);
}

/// The hidden state and, for an LSTM, the memory.
[[gnu::always_inline]] constexpr int64_t state_count(Cell cell) { return cell == Cell::Lstm ? 2 : 1; }

/// The gradients of the hidden state's product, gate by gate. A GRU's last gate has another for the input's product.
[[gnu::always_inline]] constexpr int64_t gate_gradient_count(Cell cell) {
  return cell == Cell::Gru ? 4 : gate_count(cell);
}

}  // namespace kiln
