// What a recurrent layer does between its products.
#include "kernels/simd/functions.h"
#include "kernels/simd/table.h"

namespace kiln::kernels::KILN_ISA {
namespace {

// One vector of a row's units.
struct Units {
  const CellRow& row;
  int64_t first;
  Part part;

  KILN_INLINE Vec at(const float* from, int64_t offset = 0) const { return part.load(from + offset + first); }
  KILN_INLINE void put(float* to, int64_t offset, Vec value) const { part.store(to + offset + first, value); }
  KILN_INLINE Vec from_input(int gate) const { return at(row.from_input, gate * row.width); }
  KILN_INLINE Vec from_hidden(int gate) const { return at(row.from_hidden, gate * row.width); }
  KILN_INLINE Vec gate(int number) const { return from_input(number) + from_hidden(number); }
  KILN_INLINE Vec gru_candidate(Vec reset) const { return hyperbolic_tangent(from_input(2) + reset * from_hidden(2)); }
};

template <class Body>
KILN_INLINE void each_vector_of_units(const CellRow& row, Body body) {
  for (int64_t i = 0; i < row.width; i += kLanes) body(Units{row, i, Part(row.width - i)});
}

// An LSTM takes two passes, since one long chain of functions would leave the core waiting.
[[gnu::flatten]] void advance_cell(const CellRow& request) {
  const CellRow row = request;
  const int64_t memory = row.part_stride;
  if (row.cell == Cell::Lstm) {
    each_vector_of_units(row, [&](const Units& units) {
      units.put(row.after, memory,
                sigmoid(units.gate(1)) * units.at(row.before, memory) +
                    sigmoid(units.gate(0)) * hyperbolic_tangent(units.gate(2)));
    });
    each_vector_of_units(row, [&](const Units& units) {
      units.put(row.after, 0, sigmoid(units.gate(3)) * hyperbolic_tangent(units.at(row.after, memory)));
    });
  } else if (row.cell == Cell::Gru) {
    each_vector_of_units(row, [&](const Units& units) {
      const Vec fresh = units.gru_candidate(sigmoid(units.gate(0)));
      units.put(row.after, 0, (units.at(row.before) - fresh) * sigmoid(units.gate(1)) + fresh);
    });
  } else {
    each_vector_of_units(row, [&](const Units& units) {
      const Vec sum = units.gate(0);
      units.put(row.after, 0, row.cell == Cell::Tanh ? hyperbolic_tangent(sum) : at_least(sum, Vec{}));
    });
  }
}

KILN_INLINE Vec slope_of(Vec open) { return open * (1.0F - open); }

[[gnu::flatten]] void cell_gradient(const CellGradientRow& request) {
  const CellGradientRow back = request;
  const CellRow& row = back.row;
  each_vector_of_units(row, [&](const Units& units) {
    const Vec dh = units.at(back.incoming) + units.at(back.carried);
    const auto give = [&](int gate, Vec gradient) { units.put(back.gates, gate * row.width, gradient); };
    Vec carried{};
    if (row.cell == Cell::Lstm) {
      const Vec input = sigmoid(units.gate(0));
      const Vec forget = sigmoid(units.gate(1));
      const Vec fresh = hyperbolic_tangent(units.gate(2));
      const Vec output = sigmoid(units.gate(3));
      const Vec squashed = hyperbolic_tangent(units.at(row.after, row.part_stride));
      const Vec dc = units.at(back.incoming, row.part_stride) + units.at(back.carried, row.width) +
                     dh * output * (1.0F - squashed * squashed);
      give(0, dc * fresh * slope_of(input));
      give(1, dc * units.at(row.before, row.part_stride) * slope_of(forget));
      give(2, dc * input * (1.0F - fresh * fresh));
      give(3, dh * squashed * slope_of(output));
      units.put(back.carried, row.width, dc * forget);
    } else if (row.cell == Cell::Gru) {
      const Vec reset = sigmoid(units.gate(0));
      const Vec update = sigmoid(units.gate(1));
      const Vec fresh = units.gru_candidate(reset);
      const Vec d_fresh = dh * (1.0F - update) * (1.0F - fresh * fresh);
      give(0, d_fresh * units.from_hidden(2) * slope_of(reset));
      give(1, dh * (units.at(row.before) - fresh) * slope_of(update));
      give(2, d_fresh * reset);
      give(3, d_fresh);
      carried = dh * update;
    } else {
      const Vec hidden = units.at(row.after);
      give(0, row.cell == Cell::Tanh ? dh * (1.0F - hidden * hidden) : (hidden <= 0.0F ? Vec{} : dh));
    }
    units.put(back.carried, 0, carried);
  });
}

}  // namespace

void add_cell_kernels(Microkernels& table) {
  table.advance_cell = advance_cell;
  table.cell_gradient = cell_gradient;
}

}  // namespace kiln::kernels::KILN_ISA
