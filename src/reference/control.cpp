#include "reference/control.h"

#include <algorithm>
#include <cstring>

namespace kiln::reference {
namespace {

bool is_true(const Tensor& truth) { return *truth.data<uint8_t>() != 0; }

// With no round there is no shape to go by, and `accept_result` supplies the declared one.
Tensor stacked(const std::vector<Tensor>& rounds) {
  if (rounds.empty()) return {};
  Sizes shape = rounds[0].shape();
  shape.insert(shape.begin(), std::ssize(rounds));
  Tensor result = Tensor::empty(rounds[0].dtype(), shape);
  std::byte* next = result.bytes();
  for (const Tensor& round : rounds) {
    require<InputError>(round.shape() == rounds[0].shape(), "A loop's result changes its shape between rounds.");
    next = std::copy_n(round.bytes(), round.byte_size(), next);
  }
  return result;
}

std::vector<Tensor> run_loop(const Attributes& attributes, std::vector<Tensor> operands, const SubgraphRunner& run) {
  const Subgraph& body = attributes.subgraph("body");
  const int64_t carried = attributes.integer("carried");
  std::vector<std::vector<Tensor>> stacks(body->outputs.size() - carried);
  while (is_true(run(attributes.subgraph("test"), operands)[0])) {
    std::vector<Tensor> outputs = run(body, operands);
    std::move(outputs.begin(), outputs.begin() + carried, operands.begin());
    for (size_t i = 0; i < stacks.size(); ++i) stacks[i].push_back(std::move(outputs[carried + i]));
  }
  operands.resize(carried);
  for (const std::vector<Tensor>& stack : stacks) operands.push_back(stacked(stack));
  return operands;
}

void assign(const Node& node, const Dim& size, int64_t value, const std::vector<Symbol>& symbols, Sizes& values) {
  const std::optional<Dim::Affine> form = size.as_affine();
  require<InputError>(form && form->scale == 1 && form->offset == 0 && symbols.at(form->symbol).from_data,
                      "The size {} cannot come from the data.", size);
  const Symbol& symbol = symbols[form->symbol];
  require<InputError>(
      value >= symbol.min && value <= symbol.max, "The data gives a size of {}, but it must be at {} {}, {}", value,
      value < symbol.min ? "least" : "most", value < symbol.min ? symbol.min : symbol.max, *node.origin);
  values.at(form->symbol) = value;
}

}  // namespace

std::vector<Tensor> run_control(const Node& node, std::vector<Tensor> operands, const SubgraphRunner& run) {
  if (node.op == Op::Measure) return operands;
  if (node.op == Op::While) return run_loop(node.attributes, std::move(operands), run);
  return run(node.attributes.subgraph(is_true(operands[0]) ? "then" : "else"), std::span(operands).subspan(1));
}

Tensor accept_result(const Node& node, const std::vector<Tensor>& results, const std::vector<Symbol>& symbols,
                     Sizes& values) {
  if (node.op == Op::Measure) {
    assign(node, node.attributes.dim("symbol"), *results[0].data<int64_t>(), symbols, values);
    return results[0];
  }
  const Tensor& result = results.at(node.attributes.integer("of"));
  for (int64_t axis : node.attributes.has("finds") ? node.attributes.integers("finds") : Sizes())
    assign(node, node.type.shape.at(axis), result.shape().at(axis), symbols, values);
  const Sizes shape = kiln::evaluate(node.type.shape, values);
  if (!result.defined() && element_count(shape) == 0) return Tensor::empty(node.type.dtype, shape);
  require<InputError>(result.defined() && result.shape() == shape && result.dtype() == node.type.dtype,
                      "A branch or loop gives the shape {} where {} is expected, {}", result.shape(), shape,
                      *node.origin);
  return result;
}

}  // namespace kiln::reference
