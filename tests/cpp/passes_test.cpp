#include "passes/passes.h"

#include <cmath>

#include "harness.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "ir/windows.h"
#include "reference/interpreter.h"

namespace kiln::testing {
namespace {

class Passes : public ::testing::Test {
 protected:
  Value convolve(Value input) {
    const Attributes window = attributes_of({{1}, {1}, {1}, {1}}).with("groups", int64_t{1});
    return test.graph.add(Op::Conv, {input, constant(test.graph, test.reals({3, 3, 3}))}, window);
  }

  Value per_channel() { return constant(test.graph, test.reals({1, 3, 1})); }

  // Checks that the answer stays, and returns the operators that are left.
  std::string optimized(Value result) {
    test.graph.outputs = {result.id()};
    Module module{{{"forward", test.graph, {"x"}, {"y"}, ""}}, {}, {}};
    optimize(module);
    std::map<std::string, Tensor> state;
    EXPECT_LE(relative_error(reference::run(module.methods[0].graph, {}, {&image, 1}, state)[0],
                             reference::run(test.graph, {}, {&image, 1}, state)[0]),
              1e-6);
    std::vector<std::string> names;
    for (const Node& node : module.methods[0].graph.nodes()) {
      if (!has_trait(node.op, Trait::Leaf)) names.push_back(to_text(node.op));
    }
    return join(names, " ");
  }

  Case test{0};
  Tensor image = test.reals({2, 3, 5});
  Value x = test.input(image);
};

TEST_F(Passes, BatchNormFoldsIntoTheConvolution) {
  EXPECT_EQ(optimized((convolve(x) + per_channel()) * (per_channel() * rsqrt(abs(per_channel()))) + per_channel()),
            "conv add");
}

TEST_F(Passes, AConvolutionThatOthersReadKeepsItsWeights) {
  const Value raw = convolve(x);
  EXPECT_EQ(optimized(raw * per_channel() - raw), "conv mul sub");
}

TEST_F(Passes, AScaleAlongAnotherAxisStays) {
  EXPECT_EQ(optimized(convolve(x) * constant(test.graph, test.reals({5}))), "conv mul");
}

TEST_F(Passes, AnInfiniteScaleStays) { EXPECT_EQ(optimized(convolve(x) * HUGE_VAL), "conv mul"); }

TEST_F(Passes, OnlyTheRowsThatAreReadAreComputed) {
  const auto weights = [&](const Sizes& shape) { return constant(test.graph, test.reals(shape)); };
  const Value tokens = matmul(x, weights({x.size(2).constant(), 4}));
  const Value mixed = test.graph.add(Op::Attention, {tokens, tokens, tokens, weights({1, 3, 3})}, {{"scale", 0.1}});
  const Value normal = test.graph.add(Op::LayerNorm, {mixed, weights({4}), weights({4})}, {{"epsilon", 1e-5}});
  const Value rows = reshape(transpose(normal, 0, 1), {x.size(0) * 3, 4});
  const Value block = tokens + transpose(reshape(tanh(matmul(rows, weights({4, 4}))), {3, x.size(0), 4}), 0, 1);
  optimized(slice(block, 1, 2, 1));
  const Graph narrow = narrow_to_slices(test.graph);
  for (Op op : {Op::Attention, Op::LayerNorm, Op::Tanh}) {
    EXPECT_EQ(product(std::ranges::find(narrow.nodes(), op, &Node::op)->type.shape), x.size(0) * 4) << to_text(op);
  }
  // Two different slices, and a slice along a normalised axis, need the whole.
  optimized(slice(block, 1, 0, 1) + slice(block, 1, 1, 1));
  optimized(slice(block, 2, 1, 2));
  optimized(slice(normal, 2, 1, 2));
}

TEST_F(Passes, ASliceOfOperandsWithDifferentSymbolsKeepsItsSize) {
  Graph graph;
  graph.symbols = {{"m"}, {"n"}};
  const Value a = graph.add_input({DType::Float32, {Dim::symbol(0, graph.symbols[0])}});
  const Value b = graph.add_input({DType::Float32, {Dim::symbol(1, graph.symbols[1])}});
  graph.outputs = {slice(a + b, 0, 0, 1).id()};
  const Graph narrow = narrow_to_slices(graph);
  EXPECT_EQ(narrow[narrow.outputs[0]].type.shape, Shape{1});
  EXPECT_THROW(verify_sizes(narrow, Sizes{3, 4}), InputError);
}

TEST_F(Passes, ASumOverProcessesIsNotFolded) {
  EXPECT_EQ(optimized(x + unary(Op::AllReduce, per_channel())), "all_reduce add");
}

TEST_F(Passes, DuplicatesAndDeadNodesGo) {
  tanh(x);
  EXPECT_EQ(optimized(exp(x + 2) * exp(x + 2) * 1 - 0), "add exp mul");
}

TEST_F(Passes, AProductWithZeroStaysForItsNaNs) { EXPECT_EQ(optimized(log(x) * 0), "log mul"); }

TEST_F(Passes, ThePrinterShowsTypesAndModules) {
  test.graph.origin = std::make_shared<const Origin>(Origin{"block.act", ""});
  test.graph.outputs = {clamp(x, 0, 6).id()};
  EXPECT_EQ(to_text(Method{"forward", test.graph, {"x"}, {"y"}, ""}),
            "method \"forward\" {\n  %0: float32[2, 3, 5] = input(\"x\")\n"
            "  %1: float32[2, 3, 5] = clamp(%0; min=0, max=6)  # \"block.act\"\n  return %1\n}\n");
}

TEST_F(Passes, TheVerifierRefusesWhatDoesNotFit) {
  EXPECT_THROW(x + constant(test.graph, test.reals({4})), ShapeError);
  EXPECT_THROW(slice(x, 2, 3, 3), ShapeError);
  test.graph.state_writes["missing"] = x.id();
  EXPECT_THROW(verify({{{"forward", test.graph, {"x"}, {}, ""}}, {}, {}}), ShapeError);
}

TEST(Verifier, ASizeThatOnlyHappensToBeOneDoesNotStretch) {
  Graph graph;
  graph.symbols = {{"a", 1, 9}, {"b", 1, 9}};
  const Value a = graph.add_input({DType::Float32, {Dim::symbol(0, graph.symbols[0])}});
  graph.outputs = {(a + graph.add_input({DType::Float32, {Dim::symbol(1, graph.symbols[1])}})).id()};
  EXPECT_NO_THROW(verify_sizes(graph, Sizes{4, 4}));
  EXPECT_THROW(verify_sizes(graph, Sizes{4, 1}), InputError);
}

}  // namespace
}  // namespace kiln::testing
