#include "ir/verifier.h"

#include <algorithm>
#include <set>

#include "ir/control.h"
#include "ir/shape_rules.h"

namespace kiln {
namespace {

using rules::expect;

constexpr int64_t kUnknown = -1;

void expect_type(const Type& actual, const Type& expected) {
  expect(actual.dtype == expected.dtype, "expected {}, not {}", expected, actual);
  rules::expect_shape(actual.shape, expected.shape);
}

Type state_type(const State& state, const std::string& name) {
  const auto found = state.find(name);
  expect(found != state.end(), "there is no state '{}'", name);
  return {found->second.value.dtype(), to_shape(found->second.value.shape())};
}

void verify_method(const Method& method, const State& state) {
  const Graph& graph = method.graph;
  expect(method.input_names.size() == graph.inputs().size() && method.output_names.size() == graph.outputs.size(),
         "the names do not match the inputs and outputs");
  for (NodeId root : graph.roots()) expect(root >= 0 && root < graph.size(), "there is no node {}", root);
  std::set<std::string> read;
  for (const Node& node : graph.nodes()) {
    if (node.op != Op::State) continue;
    const std::string& name = node.attributes.text("name");
    expect(node.type == state_type(state, name) && read.insert(name).second, "state '{}' is read wrongly", name);
  }
  for (const auto& [name, id] : graph.state_writes) {
    expect(read.contains(name) || is_static(graph[id].type.shape), "state '{}' is given a dynamic shape", name);
    expect_type(graph[id].type, state_type(state, name));
  }
  for (const auto& [index, id] : graph.input_writes) {
    expect(index >= 0 && index < std::ssize(graph.inputs()), "there is no input {}", index);
    expect_type(graph[id].type, graph[graph.inputs()[index]].type);
  }
}

std::string describe_range(int64_t min, int64_t max) {
  return max == kUnbounded ? message("{} or more", min) : message("{} to {}", min, max);
}

std::string describe_values(const Graph& graph, SymbolValues values) {
  std::vector<std::string> parts;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != kUnknown) parts.push_back(message("{} = {}", graph.symbols[i].name, values[i]));
  }
  return join(parts, ", ");
}

void solve_symbols(const Method& method, size_t index, const Sizes& sizes, Sizes& values) {
  const Shape& shape = method.graph[method.graph.inputs()[index]].type.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const std::optional<Dim::Affine> form = shape[axis].as_affine();
    if (!form || values[form->symbol] != kUnknown) continue;
    const Symbol& symbol = method.graph.symbols[form->symbol];
    const auto size_at = [&](int64_t value) { return (Dim(value) * form->scale + form->offset).constant(); };
    const int64_t value = (Dim(sizes[axis]) - form->offset).constant() / form->scale;
    if (value < symbol.min || value > symbol.max) {
      fail<InputError>(
          "{}(): dimension {} of '{}' is {}, but this program takes {}. Compile it with a wider range in "
          "dynamic_shapes or, if the model branches on that size, with an example of this one.",
          method.name, axis, method.input_names[index], sizes[axis],
          describe_range(size_at(symbol.min), symbol.max == kUnbounded ? kUnbounded : size_at(symbol.max)));
    }
    values[form->symbol] = value;
  }
}

void check_shape(const Method& method, size_t index, const Sizes& sizes, SymbolValues values) {
  const Shape& shape = method.graph[method.graph.inputs()[index]].type.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis].evaluate(values) == sizes[axis]) continue;
    const std::string reason = shape[axis].is_constant()
                                   ? "To let a size vary, compile with dynamic_shapes."
                                   : message("On this call {}.", describe_values(method.graph, values));
    fail<InputError>("{}(): '{}' has the shape {}, but this program takes {}. {}", method.name,
                     method.input_names[index], sizes, shape, reason);
  }
}

}  // namespace

void verify(const Module& module) {
  std::set<std::string> names;
  expect(!module.methods.empty(), "there is no method");
  for (const Method& method : module.methods) {
    expect(names.insert(method.name).second, "two methods are named '{}'", method.name);
    verify_method(method, module.state);
  }
}

void verify_sizes(const Graph& graph, SymbolValues values) {
  if (values.empty()) return;
  std::vector<Type> types;
  types.reserve(graph.size());
  std::vector<const Type*> operands;
  const Origin* origin = graph.origin.get();
  try {
    for (const Node& node : graph.nodes()) {
      origin = node.origin.get();
      if (is_control(node.op)) return;
      if (node.op == Op::Constant) {
        types.push_back(node.type);
        continue;
      }
      operands.clear();
      for (NodeId operand : node.operands) operands.push_back(&types[operand]);
      types.push_back(infer_type(node.op, operands, node.attributes.bound(values)));
      rules::expect_shape(types.back().shape, to_shape(evaluate(node.type.shape, values)));
      // A size that merely happens to be one must not stretch: strides were chosen before it was known.
      if (info(node.op).kind != OpKind::Pointwise && node.op != Op::Broadcast && node.op != Op::MatMul) continue;
      const size_t kept = node.op == Op::MatMul ? 2 : 0;
      for (NodeId operand : node.operands) {
        const Shape& shape = graph[operand].type.shape;
        for (size_t back = kept + 1; back <= shape.size(); ++back) {
          const size_t axis = shape.size() - back;
          expect(shape[axis] == 1 ||
                     types[operand].shape[axis] == *(types.back().shape.end() - static_cast<int64_t>(back)),
                 "{} does not broadcast to {}", types[operand], types.back());
        }
      }
    }
    for (const auto& [index, id] : graph.input_writes) expect_type(types[id], types[graph.inputs()[index]]);
    for (const Node& node : graph.nodes()) {
      const auto write =
          node.op == Op::State ? graph.state_writes.find(node.attributes.text("name")) : graph.state_writes.end();
      if (write != graph.state_writes.end()) expect_type(types[write->second], node.type);
    }
  } catch (const ShapeError& error) {
    fail<InputError>("With {}, the sizes do not fit {}\n  {}", describe_values(graph, values), *origin, error.what());
  }
}

Sizes bind_symbols(const Method& method, std::span<const Tensor> inputs) {
  const Graph& graph = method.graph;
  if (inputs.size() != graph.inputs().size()) {
    fail<InputError>("{}() takes {} tensors ({}), but got {}.", method.name, graph.inputs().size(),
                     join(method.input_names, ", "), inputs.size());
  }
  Sizes values(graph.symbols.size(), kUnknown);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Type& type = graph[graph.inputs()[i]].type;
    const std::string& name = method.input_names[i];
    require<InputError>(inputs[i].defined(), "{}(): '{}' holds no tensor.", method.name, name);
    require<InputError>(inputs[i].dtype() == type.dtype,
                        "{}(): '{}' is {}, but this program takes {}. Convert it first.", method.name, name,
                        inputs[i].dtype(), type.dtype);
    require<InputError>(inputs[i].rank() == type.rank(), "{}(): '{}' has the shape {}, but this program takes {}.",
                        method.name, name, inputs[i].shape(), type.shape);
    solve_symbols(method, i, inputs[i].shape(), values);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    require<UnsupportedError>(values[i] != kUnknown || graph.symbols[i].from_data,
                              "{}(): no input gives the size '{}'.", method.name, graph.symbols[i].name);
  }
  for (size_t i = 0; i < inputs.size(); ++i) check_shape(method, i, inputs[i].shape(), values);
  for (const Dim& guard : graph.guards) {
    if (guard.evaluate(values) != 0) continue;
    fail<InputError>(
        "{}(): the model was captured on a path that needs {}, but on this call {}. "
        "Compile it with an example of this size.",
        method.name, guard, describe_values(graph, values));
  }
  return values;
}

}  // namespace kiln
