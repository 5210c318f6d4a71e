#include "reference/interpreter.h"

#include <cstring>

#include "core/collectives.h"
#include "core/interrupt.h"
#include "ir/builder.h"
#include "ir/control.h"
#include "reference/control.h"
#include "reference/operators.h"

namespace kiln::reference {
namespace {

using Implementation = void (*)(const Call&);

void all_reduce(const Call& call) {
  std::memcpy(call.result.bytes(), call[0].bytes(), call.result.byte_size());
  CollectiveScope::sum(call.result);
}

Implementation implementation_of(Op op) {
  if (info(op).kind == OpKind::Pointwise) return pointwise;
  if (has_trait(op, Trait::Leaf | Trait::Generator)) return source;
  if (has_trait(op, Trait::Reduction)) return reduction;
  if (has_trait(op, Trait::ArgReduction | Trait::Scan) || op == Op::ArgSort) return along_axis;
  if (has_trait(op, Trait::Movement)) return movement;
  if (has_trait(op, Trait::Indexed) || op == Op::CheckIndex) return indexing;
  if (has_trait(op, Trait::Convolution)) return convolution;
  if (has_trait(op, Trait::Pooling)) return pooling;
  if (op == Op::NonMaxSuppression) return non_max_suppression;
  if (op == Op::MatMul) return matmul;
  if (op == Op::AllReduce) return all_reduce;
  fail<UnsupportedError>("The reference interpreter has no operator {}.", op);
}

Tensor evaluate_composite(Op op, const Attributes& attributes, std::span<const Tensor> operands) {
  Graph graph;
  std::vector<Value> values;
  for (const Tensor& operand : operands) values.push_back(constant(graph, operand));
  graph.outputs = {info(op).expand(values, attributes).id()};
  std::map<std::string, Tensor> no_state;
  return run(graph, {}, {}, no_state)[0];
}

}  // namespace

Sizes broadcast_strides(const Sizes& shape, size_t rank) {
  Sizes strides = row_major_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  strides.insert(strides.begin(), rank - shape.size(), 0);
  return strides;
}

Sizes all_offsets(Sizes shape, Sizes strides) {
  Sizes offsets(element_count(shape));
  const LoopNest nest = LoopNest{std::move(shape), {std::move(strides)}}.merged(1);
  list_offsets(nest.sizes, nest.strides[0], 0, std::ssize(offsets), offsets.data());
  return offsets;
}

Tensor evaluate(Op op, const Attributes& attributes, std::span<const Tensor> operands) {
  if (op == Op::Constant) return attributes.tensor("value");
  std::vector<Type> types(operands.size());
  std::vector<const Type*> pointers;
  for (size_t i = 0; i < operands.size(); ++i) {
    types[i] = {operands[i].dtype(), to_shape(operands[i].shape())};
    pointers.push_back(&types[i]);
  }
  const Type type = infer_type(op, pointers, attributes);
  const Sizes shape = kiln::evaluate(type.shape, {});
  if (op == Op::Reshape) return operands[0].reshaped(shape);
  if (op == Op::Detach || op == Op::Overwrite) return operands.back();
  if (info(op).expand != nullptr && !has_trait(op, Trait::Direct)) return evaluate_composite(op, attributes, operands);
  Tensor result = Tensor::empty(type.dtype, shape);
  if (result.size() > 0) implementation_of(op)({op, attributes, operands, result});
  return result;
}

std::vector<Tensor> run(const Graph& graph, SymbolValues given, std::span<const Tensor> inputs,
                        std::map<std::string, Tensor>& state) {
  Sizes values(given.begin(), given.end());
  const auto run_subgraph = [&](const Subgraph& subgraph, std::span<const Tensor> operands) {
    return run(*subgraph, values, operands, state);
  };
  std::vector<Tensor> results(graph.size());
  std::vector<Tensor> siblings;
  std::vector<int> uses = graph.use_counts();
  for (NodeId id = 0; id < graph.size(); ++id) {
    stop_if_asked();
    const Node& node = graph[id];
    std::vector<Tensor> operands;
    for (NodeId operand : node.operands) {
      operands.push_back(results[operand]);
      if (--uses[operand] == 0) results[operand] = {};
    }
    if (node.op == Op::Input) {
      results[id] = inputs[node.attributes.integer("index")].clone();
    } else if (node.op == Op::State) {
      results[id] = state.at(node.attributes.text("name"));
    } else if (is_control(node.op)) {
      if (!are_siblings(node, graph[id - 1])) siblings = run_control(node, operands, run_subgraph);
      results[id] = accept_result(node, siblings, graph.symbols, values);
    } else {
      results[id] = evaluate(node.op, node.attributes.bound(values), operands);
    }
  }
  for (const auto& [name, id] : graph.state_writes) state[name] = results[id];
  for (const auto& [index, id] : graph.input_writes) {
    std::memcpy(inputs[index].bytes(), results[id].bytes(), results[id].byte_size());
  }
  std::vector<Tensor> outputs;
  outputs.reserve(graph.outputs.size());
  for (NodeId id : graph.outputs) outputs.push_back(results[id].clone());
  return outputs;
}

}  // namespace kiln::reference
