#include "ir/recurrence.h"

#include "harness.h"

namespace kiln::testing {
namespace {

TEST(Recurrence, MatchesItsLoopThereAndBack) {
  for (int seed = 0; seed < 48; ++seed) {
    Case test(seed);
    const Attributes attributes{{"cell", std::string(std::array{"lstm", "gru", "tanh", "relu"}[seed % 4])}};
    const Cell cell = cell_in(attributes);
    const int64_t steps = test.pick({1, 2, 5});
    const int64_t batch = test.pick({1, 2, 3, 6});
    const int64_t width = test.pick({1, 7, 16, 37});
    const int64_t gates = gate_count(cell) * width;
    const Value from_inputs = test.scrambled_input({steps, batch, gates});
    const Tensor numbers = test.reals({gates, width}, 0.2);
    const Value weights = test.coin() ? constant(test.graph, numbers) : test.input(numbers);
    const Value first = test.scrambled_input({state_count(cell), batch, width});
    const Value states =
        test.graph.add(Op::Recurrence, {from_inputs, first, weights, test.input(test.reals({gates}))}, attributes);
    const Value gradients = test.graph.add(Op::RecurrenceGrad,
                                           {from_inputs, test.input(test.reals({steps, batch, gates})), states, weights,
                                            test.input(test.reals(evaluate(states.shape(), {})))},
                                           attributes);
    EXPECT_TRUE(any_has(test.expect_match({states, gradients}, 1e-5), "recurrent"));
  }
}

}  // namespace
}  // namespace kiln::testing
