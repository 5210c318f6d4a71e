#include <cmath>
#include <functional>

#include "core/strides.h"
#include "import/executorch/calls.h"
#include "ir/quantized.h"
#include "ir/windows.h"

namespace kiln::pte {
namespace {

using xnn::Kind;
using Scheme = xnn::Quantization::Scheme;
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

// Images come out of one layer and go into the next as permutations of channels-first values, which then cancel.
kiln::Value permuted(kiln::Value x, Sizes order) {
  if (x.op() != Op::Permute || x.rank() != std::ssize(order)) return permute(x, order);
  for (int64_t& axis : order) axis = x.attributes().integers("order")[x.axis(axis)];
  return permute(x.operand(0), order);
}

// A pointwise function, which goes under a permutation that all its operands have.
kiln::Value under_permutation(Values operands, const std::function<kiln::Value(const Values&)>& function) {
  const auto order_of = [](kiln::Value x) {
    return x.op() == Op::Permute ? x.attributes().integers("order") : Sizes();
  };
  const Sizes order = order_of(operands[0]);
  if (order.empty() || std::ranges::count(operands, order, order_of) != std::ssize(operands)) return function(operands);
  for (kiln::Value& x : operands) x = x.operand(0);
  return permute(function(operands), order);
}

bool has_scheme(const xnn::Value& value, Scheme scheme) {
  return value.quantization && value.quantization->scheme == scheme;
}

kiln::Value zero_point_of(Graph& graph, const xnn::Value& value) {
  return scalar(graph, value.dtype, static_cast<double>(value.quantization.value().zero_point));
}

kiln::Value to_numbers(kiln::Value x, const xnn::Value& value) {
  if (!has_scheme(value, Scheme::PerTensor)) return x;
  return quantize(cast(x, DType::Float32), format_of(value.dtype), constant(x.graph(), value.quantization->scales),
                  zero_point_of(x.graph(), value));
}

kiln::Value to_reals(kiln::Value x, const xnn::Value& value) {
  if (!has_scheme(value, Scheme::PerTensor)) return x;
  return dequantize(x, format_of(value.dtype), constant(x.graph(), value.quantization->scales),
                    zero_point_of(x.graph(), value));
}

// As `value` would hold it. The engine rounds a dynamic one in the layers that read it.
kiln::Value held_as(kiln::Value x, const xnn::Value& value) {
  if (!value.quantization) return cast(x, value.dtype);
  return x.op() == Op::Dequantize && x.operand(0).op() == Op::Quantize && x.operand(0).dtype() == value.dtype &&
                 has_scheme(value, Scheme::PerTensor) &&
                 uniform_value(x.operand(1)) == value.quantization->scales.data<float>()[0] &&
                 uniform_value(x.operand(2)) == static_cast<double>(value.quantization->zero_point)
             ? x
             : to_reals(to_numbers(x, value), value);
}

// With its axes in `order`. The numbers themselves are reordered, since layers take them only as they lie.
kiln::Value quantized_constant(Graph& graph, const xnn::Value& value, const Sizes& order) {
  const xnn::Quantization& quantization = value.quantization.value();
  require<FileError>(quantization.scheme != Scheme::Dynamic && order.size() == value.sizes.size(),
                     "an XNNPACK constant does not suit its node");
  kiln::Value scales = constant(graph, quantization.scales);
  if (quantization.scheme == Scheme::PerChannel) {
    Sizes shape(order.size(), 1);
    shape[inverse_order(order)[quantization.axis]] = quantization.scales.size();
    scales = constant(graph, quantization.scales.reshaped(shape));
  }
  if (quantization.is_packed) {
    const Tensor numbers = value.constant.clone();
    for (uint8_t& pair : std::span(numbers.data<uint8_t>(), numbers.size())) pair ^= 0x88;
    return slice(dequantize(constant(graph, numbers), Format::Int4, scales), 1, 0, value.sizes[1]);
  }
  const Sizes own = row_major_strides(value.sizes);
  Sizes shape;
  Sizes strides;
  for (const int64_t axis : order) {
    shape.push_back(value.sizes[axis]);
    strides.push_back(own[axis]);
  }
  const kiln::Value numbers = constant(
      graph, strides == own ? value.constant : Tensor::gather(value.dtype, shape, strides, value.constant.bytes()));
  if (value.dtype == DType::Int32) return cast(numbers, DType::Float32) * scales;
  return dequantize(numbers, format_of(value.dtype), scales,
                    quantization.zero_point == 0 ? std::nullopt : std::optional(zero_point_of(graph, value)));
}

// A node with weights, whose data and weights are still to be put in the order that it wants.
struct Layer {
  const xnn::Node& node;
  const xnn::Graph& delegate;
  const Values& inputs;

  const xnn::Value& stored(size_t index) const { return delegate.values[node.inputs[index]]; }
  bool is_quantized() const { return stored(1).quantization && stored(1).constant.defined(); }

  // The engine knows an integer layer by the rounding just before it.
  kiln::Value data(kiln::Value x) const {
    return is_quantized() ? cast(stored(0).quantization ? held_as(x, stored(0)) : x, DType::Float32) : x;
  }

  kiln::Value weights(kiln::Value x, const Sizes& order) const {
    require<FileError>(!is_quantized() || !stored(1).quantization->is_packed, "only linear layers have 4-bit weights");
    return is_quantized() ? quantized_constant(x.graph(), stored(1), order)
                          : permute(cast(inputs[1], x.dtype()), order);
  }

  Attributes attributes(const Attributes& own) const {
    return with_products(own, has_scheme(stored(0), Scheme::Dynamic) ? Format::Int8 : Format::Float32);
  }

  kiln::Value with_bias(kiln::Value result, int axis) const {
    return inputs.size() < 3 ? result : result + spread(cast(inputs[2], result.dtype()), axis, result.rank());
  }
};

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
kiln::Value image_layer(const Layer& layer, kiln::Value x) {
  const xnn::Node& node = layer.node;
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
  x = layer.data(x);
  if (node.kind == Kind::Deconvolution) {
    return layer.with_bias(deconvolution(node, x, cast(layer.inputs[1], x.dtype())), 1);
  }
  const kiln::Value filters = layer.weights(x, node.kind == Kind::Depthwise ? Sizes{3, 0, 1, 2} : Sizes{0, 3, 1, 2});
  return layer.with_bias(graph.add(Op::Conv, {x, filters}, layer.attributes(window.with("groups", node.groups))), 1);
}

kiln::Value fully_connected(const Layer& layer) {
  const bool is_row = layer.inputs[0].rank() == 1;
  const kiln::Value x = layer.data(is_row ? unsqueeze(layer.inputs[0], 0) : layer.inputs[0]);
  kiln::Value weights = layer.inputs[1];
  weights = cast((layer.node.flags & xnn::kTransposed) != 0 ? weights : transpose(weights), x.dtype());
  const kiln::Value result = x.graph().add(Op::MatMul, {x, weights}, layer.attributes({}));
  return layer.with_bias(is_row ? flatten(result) : result, layer.inputs[0].rank() - 1);
}

kiln::Value sliced(const xnn::Node& node, kiln::Value x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t end = node.first.at(axis) + node.sizes.at(axis);
    const Dim start = min(node.first[axis], x.size(axis));
    x = slice(x, axis, start, (end == 0 ? x.size(axis) : min(end, x.size(axis))) - start);
  }
  return x;
}

kiln::Value result_of(const xnn::Node& node, const xnn::Graph& delegate, const Values& inputs) {
  const kiln::Value x = inputs[0];
  if (const std::optional<Op> op = operator_of(node.kind)) {
    return under_permutation(inputs, [&](const Values& operands) { return x.graph().add(*op, operands); });
  }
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
    case Kind::FullyConnected: return fully_connected({node, delegate, inputs});
    case Kind::BatchMatMul: return matmul(x, (node.flags & xnn::kTransposed) != 0 ? transpose(inputs[1]) : inputs[1]);
    case Kind::GlobalAverage:
      return (node.flags & xnn::kKeepAxes) != 0 ? mean(x, {-3, -2}) : squeeze(mean(x, {-3, -2}), {-3, -2});
    case Kind::Transpose: return permuted(x, node.first);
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
    case Kind::Bilinear: return permute(image_layer({node, delegate, inputs}, permuted(x, {0, 3, 1, 2})), {0, 2, 3, 1});
    default: fail<UnsupportedError>("The program has XNNPACK's {}, which Kiln lacks.", node.kind);
  }
}

}  // namespace

void import_delegate(Machine& machine, const xnn::Graph& graph, const std::vector<int>& arguments) {
  std::map<int, kiln::Value> values;
  for (int id = 0; id < std::ssize(graph.values); ++id) {
    const xnn::Value& value = graph.values[id];
    const bool is_fixed = !value.quantization || has_scheme(value, Scheme::PerTensor);
    require<FileError>(is_fixed || (!value.argument && value.constant.defined() != has_scheme(value, Scheme::Dynamic)),
                       "an XNNPACK value cannot have its kind of scales");
    if (value.constant.defined()) {
      values[id] = value.quantization
                       ? quantized_constant(machine.graph(), value, axis_range(0, std::ssize(value.sizes)))
                       : constant(machine.graph(), value.constant);
    }
    if (value.argument && !value.is_output) {
      values[id] = under_permutation({machine.read_stored(arguments.at(*value.argument))},
                                     [&](const Values& numbers) { return to_reals(numbers[0], value); });
    }
  }
  const auto known = [&](int id) {
    require<FileError>(values.contains(id), "an XNNPACK value is read before it is written");
    return values.at(id);
  };
  for (const xnn::Node& node : graph.nodes) {
    Values inputs;
    for (const int id : node.inputs) inputs.push_back(known(id));
    values[node.outputs[0]] = under_permutation({result_of(node, graph, inputs)}, [&](const Values& result) {
      const bool is_bounded = node.min != -INFINITY || node.max != INFINITY;
      return held_as(is_bounded ? clamp(result[0], node.min, node.max) : result[0], graph.values[node.outputs[0]]);
    });
  }
  for (int id = 0; id < std::ssize(graph.values); ++id) {
    const xnn::Value& value = graph.values[id];
    if (value.is_output) machine.write_stored(arguments.at(*value.argument), to_numbers(known(id), value));
  }
}

}  // namespace kiln::pte
