#include <cmath>

#include "import/executorch/calls.h"
#include "ir/windows.h"

namespace kiln::pte {
namespace {

using xnn::Kind;
using Values = std::vector<kiln::Value>;

std::optional<Op> operator_of(Kind kind) {
  switch (kind) {
    case Kind::Add: return Op::Add;
    case Kind::Subtract: return Op::Sub;
    case Kind::Multiply: return Op::Mul;
    case Kind::Divide: return Op::Div;
    case Kind::Minimum: return Op::Minimum;
    case Kind::Maximum: return Op::Maximum;
    case Kind::Negate: return Op::Neg;
    case Kind::Abs: return Op::Abs;
    case Kind::Floor: return Op::Floor;
    case Kind::Sqrt: return Op::Sqrt;
    case Kind::Rsqrt: return Op::Rsqrt;
    case Kind::Exp: return Op::Exp;
    case Kind::Log: return Op::Log;
    case Kind::Sin: return Op::Sin;
    case Kind::Cos: return Op::Cos;
    case Kind::Tanh: return Op::Tanh;
    case Kind::Sigmoid: return Op::Sigmoid;
    case Kind::Gelu: return Op::Gelu;
    case Kind::GeluTanh: return Op::GeluTanh;
    case Kind::HardSwish: return Op::HardSwish;
    default: return std::nullopt;
  }
}

kiln::Value channels_first(kiln::Value x) { return permute(x, {0, 3, 1, 2}); }

kiln::Value with_bias(kiln::Value result, const Values& inputs, int axis) {
  return inputs.size() < 3 ? result : result + spread(cast(inputs[2], result.dtype()), axis, result.rank());
}

kiln::Value deconvolution(const xnn::Node& node, kiln::Value x, kiln::Value weights) {
  const Shape grouped{node.groups, node.group_outputs, node.sizes[0], node.sizes[1], node.group_inputs};
  weights = reshape(permute(reshape(weights, grouped), {0, 4, 1, 2, 3}),
                    {Dim(node.groups) * node.group_inputs, node.group_outputs, node.sizes[0], node.sizes[1]});
  const Window& window = node.window;
  Shape size;
  for (int axis = 0; axis < 2; ++axis) {
    size.push_back((x.size(axis + 2) - 1) * window.stride[axis] + Dim(node.sizes[axis] - 1) * window.dilation[axis] +
                   1 + node.extra[axis] - window.pad_before[axis] - window.pad_after[axis]);
  }
  return x.graph().add(Op::ConvTranspose, {x, weights},
                       attributes_of(window).with("groups", node.groups).with("size", size));
}

// The data and the result are channels-first.
kiln::Value image_layer(const xnn::Node& node, kiln::Value x, const Values& inputs) {
  Graph& graph = x.graph();
  require<UnsupportedError>((node.flags & ~xnn::kAlignCorners & ~xnn::kKeepAxes) == 0,
                            "The program has XNNPACK's {} with the flags {}, which Kiln lacks.", node.kind, node.flags);
  if (node.kind == Kind::Bilinear) {
    return graph.add(Op::Resize, {x},
                     {{"mode", std::string("linear")},
                      {"size", to_shape(node.sizes)},
                      {"scales", std::vector<double>(2)},
                      {"align_corners", flag((node.flags & xnn::kAlignCorners) != 0)}});
  }
  const Attributes window = attributes_of(node.window);
  if (node.kind == Kind::MaxPool || node.kind == Kind::AveragePool) {
    return graph.add(node.kind == Kind::MaxPool ? Op::MaxPool : Op::AvgPool, {x},
                     window.with("kernel", to_shape(node.sizes)));
  }
  const kiln::Value weights = cast(inputs[1], x.dtype());
  if (node.kind == Kind::Deconvolution) return with_bias(deconvolution(node, x, weights), inputs, 1);
  const kiln::Value filters = node.kind == Kind::Depthwise ? permute(weights, {3, 0, 1, 2}) : channels_first(weights);
  return with_bias(graph.add(Op::Conv, {x, filters}, window.with("groups", node.groups)), inputs, 1);
}

kiln::Value fully_connected(const xnn::Node& node, const Values& inputs) {
  const kiln::Value x = inputs[0];
  const kiln::Value weights = cast((node.flags & xnn::kTransposed) != 0 ? inputs[1] : transpose(inputs[1]), x.dtype());
  const kiln::Value result = x.rank() == 1 ? flatten(matmul(unsqueeze(x, 0), weights)) : matmul(x, weights);
  return with_bias(result, inputs, result.rank() - 1);
}

kiln::Value sliced(const xnn::Node& node, kiln::Value x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t end = node.first.at(axis) + node.sizes.at(axis);
    const Dim start = min(node.first[axis], x.size(axis));
    x = slice(x, axis, start, (end == 0 ? x.size(axis) : min(end, x.size(axis))) - start);
  }
  return x;
}

kiln::Value result_of(const xnn::Node& node, const Values& inputs) {
  const kiln::Value x = inputs[0];
  if (const std::optional<Op> op = operator_of(node.kind)) return x.graph().add(*op, inputs);
  switch (node.kind) {
    case Kind::Clamp:
    case Kind::Convert:
    case Kind::Copy: return x;
    case Kind::Ceiling: return -unary(Op::Floor, -x);
    case Kind::Square: return x * x;
    case Kind::LeakyRelu: return where(x < 0, x * static_cast<double>(node.factor), x);
    case Kind::Prelu: return where(x < 0, x * cast(inputs[1], x.dtype()), x);
    case Kind::Elu: return where(x < 0, unary(Op::Expm1, x) * static_cast<double>(node.factor), x);
    case Kind::Softmax: return along(Op::Softmax, x, -1);
    case Kind::FullyConnected: return fully_connected(node, inputs);
    case Kind::BatchMatMul: return matmul(x, (node.flags & xnn::kTransposed) != 0 ? transpose(inputs[1]) : inputs[1]);
    case Kind::GlobalAverage:
      return (node.flags & xnn::kKeepAxes) != 0 ? mean(x, {-3, -2}) : squeeze(mean(x, {-3, -2}), {-3, -2});
    case Kind::Transpose: return permute(x, node.first);
    case Kind::Reshape: return reshape(x, completed(to_shape(node.sizes), 0, x));
    case Kind::Slice: return sliced(node, x);
    case Kind::Pad: return pad(x, to_shape(node.first), to_shape(node.sizes), static_cast<double>(node.factor));
    case Kind::Concat2:
    case Kind::Concat3:
    case Kind::Concat4:
    case Kind::Concat5: return concat(inputs, node.first[0]);
    case Kind::Convolution:
    case Kind::Depthwise:
    case Kind::Deconvolution:
    case Kind::MaxPool:
    case Kind::AveragePool:
    case Kind::Bilinear: return permute(image_layer(node, channels_first(x), inputs), {0, 2, 3, 1});
    default: fail<UnsupportedError>("The program has XNNPACK's {}, which Kiln lacks.", node.kind);
  }
}

}  // namespace

void import_delegate(Machine& machine, const xnn::Graph& graph, const std::vector<int>& arguments) {
  std::map<int, kiln::Value> values;
  for (int id = 0; id < std::ssize(graph.values); ++id) {
    const xnn::Value& value = graph.values[id];
    if (value.constant.defined()) values[id] = constant(machine.graph(), value.constant);
    if (value.argument && !value.is_output) values[id] = machine.read_stored(arguments.at(*value.argument));
  }
  const auto known = [&](int id) {
    require<FileError>(values.contains(id), "an XNNPACK value is read before it is written");
    return values.at(id);
  };
  for (const xnn::Node& node : graph.nodes) {
    Values inputs;
    for (const int id : node.inputs) inputs.push_back(known(id));
    const kiln::Value result = cast(result_of(node, inputs), graph.values[node.outputs[0]].dtype);
    values[node.outputs[0]] =
        node.min == -INFINITY && node.max == INFINITY ? result : clamp(result, node.min, node.max);
  }
  for (int id = 0; id < std::ssize(graph.values); ++id) {
    if (graph.values[id].is_output) machine.write_stored(arguments.at(*graph.values[id].argument), known(id));
  }
}

}  // namespace kiln::pte
