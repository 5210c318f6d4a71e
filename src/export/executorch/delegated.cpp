#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "export/common/channels_last.h"
#include "export/common/patterns.h"
#include "export/executorch/translator.h"
#include "ir/windows.h"

namespace kiln::executorch {
namespace {

using xnn::Kind;

// XNNPACK's maximum, minimum, exp and log drop NaN, its sqrt(inf) and rsqrt(0) are NaN, and its sin and cos fail for
// large angles. So those stay portable, unless their operand is known to be harmless.
std::optional<Kind> pointwise_kind(Value x) {
  switch (x.op()) {
    case Op::Rsqrt: return exporting::is_guarded(x.operand(0)) ? std::optional(Kind::Rsqrt) : std::nullopt;
    case Op::Exp: return exporting::is_legal(x.node()) ? std::optional(Kind::Exp) : std::nullopt;
    case Op::Neg: return Kind::Negate;
    case Op::Abs: return Kind::Abs;
    case Op::Floor: return Kind::Floor;
    case Op::Tanh: return Kind::Tanh;
    case Op::Sigmoid: return Kind::Sigmoid;
    case Op::Gelu: return Kind::Gelu;
    case Op::GeluTanh: return Kind::GeluTanh;
    case Op::HardSwish: return Kind::HardSwish;
    case Op::Cast: return Kind::Convert;
    case Op::Add: return Kind::Add;
    case Op::Sub: return Kind::Subtract;
    case Op::Mul: return Kind::Multiply;
    case Op::Div: return Kind::Divide;
    default: return std::nullopt;
  }
}

// [in, out of a group, rows, columns] as [out, rows, columns, in of a group].
Value deconvolution_weights(Value weights, int64_t groups) {
  const Shape& shape = weights.shape();
  const Dim inputs = floor_divide(shape[0], groups);
  const Value grouped = reshape(weights, {groups, inputs, shape[1], shape[2], shape[3]});
  return reshape(permute(grouped, {0, 2, 3, 4, 1}), {shape[1] * groups, shape[2], shape[3], inputs});
}

}  // namespace

Slot Translator::add_node(xnn::Node node, std::vector<Slot> inputs, const Type& result) {
  const Slot out = tensor(result);
  add_step({.kind = Step::Kind::Xnnpack, .node = std::move(node), .arguments = std::move(inputs), .results = {out}});
  return out;
}

Slot Translator::filled(DType dtype, Sizes shape, double value) {
  const std::vector<double> elements(element_count(shape), value);
  return emit_constant(tensor_of(dtype, std::move(shape), elements));
}

Step* Translator::open_layer(Slot result) {
  if (edge_.steps.empty() || edge_.steps.back().kind != Step::Kind::Xnnpack) return nullptr;
  Step& step = edge_.steps.back();
  const Kind kind = step.node.kind;
  const bool is_layer = kind == Kind::FullyConnected || kind == Kind::Convolution || kind == Kind::Deconvolution;
  const bool is_bounded = step.node.min != -INFINITY || step.node.max != INFINITY;
  return is_layer && !is_bounded && step.results[0] == result ? &step : nullptr;
}

xnn::Node Translator::window_node(Value layer) {
  const Attributes& attributes = layer.attributes();
  xnn::Node node{.window = window_of(attributes, 2)};
  if (layer.op() == Op::MaxPool) {
    node.kind = Kind::MaxPool;
    node.sizes = evaluate(attributes.dims("kernel"), {});
    return node;
  }
  const bool is_transposed = layer.op() == Op::ConvTranspose;
  const Sizes shape = evaluate(layer.operand(1).shape(), {});
  node.kind = is_transposed ? Kind::Deconvolution : Kind::Convolution;
  node.groups = attributes.integer("groups");
  node.sizes = {shape[2], shape[3]};
  node.group_inputs = is_transposed ? shape[0] / node.groups : shape[1];
  node.group_outputs = is_transposed ? shape[1] : shape[0] / node.groups;
  for (int axis = 0; is_transposed && axis < 2; ++axis) {
    node.extra[axis] =
        deconvolution_extra(std::vector{layer.operand(0), layer.operand(1)}, attributes, axis).constant();
  }
  return node;
}

Slot Translator::delegated_layer(Value layer, const Type& result) {
  const Attributes& attributes = layer.attributes();
  std::vector inputs{slot(exporting::channels_last_data(layer))};
  if (layer.op() == Op::Resize) {
    return add_node({.kind = Kind::Bilinear,
                     .flags = attributes.flag("align_corners") ? xnn::kAlignCorners : 0,
                     .sizes = evaluate(attributes.dims("size"), {})},
                    inputs, result);
  }
  const xnn::Node node = window_node(layer);
  if (layer.op() == Op::MaxPool) return add_node(node, inputs, result);
  const Value weights = layer.operand(1);
  if (exporting::is_narrow_constant(weights)) return layer_of_floats(layer, node, inputs[0], weights, result);
  inputs.push_back(
      slot(layer.op() == Op::Conv ? exporting::channels_last(weights) : deconvolution_weights(weights, node.groups)));
  return add_node(node, inputs, result);
}

Slot Translator::delegated_product(Value x) {
  const Value b = x.operand(1);
  const bool is_swapped = exporting::swaps_last_axes(b);
  if (is_swapped && exporting::is_narrow_constant(b.operand(0)))
    return layer_of_floats(x, {Kind::FullyConnected}, slot(x.operand(0)), b.operand(0), x.type());
  const std::vector inputs{slot(x.operand(0)), slot(is_swapped ? b.operand(0) : b)};
  const bool is_layer = b.rank() == 2 && is_static(b.shape());
  return add_node({.kind = is_layer ? Kind::FullyConnected : Kind::BatchMatMul,
                   .flags = is_swapped != is_layer ? xnn::kTransposed : 0},
                  inputs, x.type());
}

std::optional<Slot> Translator::delegated_bias(Value x) {
  const Value layer = x.operand(0);
  const bool is_layer =
      absorbs(layer, Op::MatMul) || (absorbs(layer, Op::Permute) && exporting::is_legal(layer.node()));
  if (!is_layer || layer.shape() != x.shape()) return std::nullopt;
  const std::optional<Value> bias = exporting::as_bias(x.operand(1), layer, x.rank() - 1);
  if (!bias) return std::nullopt;
  const Slot row = slot(*bias);
  const Slot result = slot(layer);
  Step* step = open_layer(result);
  // The runtime packs constant weights with their bias when it loads, and then frees every constant bias.
  if (step == nullptr || edge_.is_constant(step->arguments[1]) != edge_.is_constant(row)) return std::nullopt;
  // XNNPACK's layer of floats and integer weights would multiply the bias by their scales.
  if (step->rounded_axes == 0 && edge_.quantizations.contains(step->arguments[1])) return std::nullopt;
  step->arguments.push_back(row);
  return result;
}

Slot Translator::delegated_clamp(Value x) {
  const auto min = static_cast<float>(x.attributes().real("min"));
  const auto max = static_cast<float>(x.attributes().real("max"));
  const bool is_only_reader = absorbs(x.operand(0), x.operand(0).op());
  const Slot operand = slot(x.operand(0));
  Step* step = is_only_reader && min < max ? open_layer(operand) : nullptr;
  if (step == nullptr)
    return add_node({.kind = Kind::Clamp, .min = std::min(min, max), .max = max}, {operand}, x.type());
  step->node.min = min;
  step->node.max = max;
  return operand;
}

// XNNPACK averages only the two axes before the last, so each other run of axes is viewed as those.
Slot Translator::delegated_mean(Value total) {
  Type type = total.operand(0).type();
  Slot result = slot(total.operand(0));
  Sizes axes = total.attributes().integers("axes");
  const xnn::Node average{.kind = Kind::GlobalAverage, .flags = xnn::kKeepAxes};
  const auto is_free = [&](int64_t axis) { return type.shape[axis] == 1 || std::ranges::count(axes, axis) > 0; };
  const auto is_in_place = [&](int64_t axis) { return axis == type.rank() - 3 || axis == type.rank() - 2; };
  if (type.rank() >= 3 && is_free(type.rank() - 3) && is_free(type.rank() - 2) &&
      std::erase_if(axes, is_in_place) > 0) {
    type.shape[type.rank() - 3] = type.shape[type.rank() - 2] = 1;
    result = add_node(average, {result}, type);
  }
  while (!axes.empty()) {
    const int64_t end = axes.back() + 1;
    int64_t first = end - 1;
    while (first > 0 && is_free(first - 1)) --first;
    std::erase_if(axes, [&](int64_t axis) { return axis >= first; });
    const std::span<Dim> shape(type.shape);
    const Dim outer = product(shape.first(first));
    const Dim inner = product(shape.subspan(end));
    result = view(result, {type.dtype, {outer, 1, product(shape.subspan(first, end - first)), inner}});
    result = add_node(average, {result}, {type.dtype, {outer, 1, 1, inner}});
    std::ranges::fill(shape.subspan(first, end - first), Dim(1));
    result = view(result, type);
  }
  return result;
}

// A product with ones is exact for whole numbers. A mean times its count is not, which only a gradient can bear.
std::optional<Slot> Translator::delegated_sum(Value x) {
  constexpr int64_t kMaxDepth = 4096;
  const Value terms = x.operand(0);
  const Dim count = exporting::term_count(x);
  if (!count.is_constant()) return std::nullopt;
  if (x.attributes().integers("axes") == Sizes{x.rank() - 1} && count.constant() <= kMaxDepth) {
    return add_node({Kind::FullyConnected}, {slot(terms), filled(x.dtype(), {1, count.constant()}, 1)}, x.type());
  }
  if (!lowering_.trains || terms.op() == Op::Cast || terms.op() == Op::Where) return std::nullopt;
  return add_node({Kind::Multiply}, {delegated_mean(x), filled(x.dtype(), {}, count.evaluate_real({}))}, x.type());
}

std::optional<Slot> Translator::delegated_slice(Value x) {
  const auto is_static_slice = [](Value y) {
    return y.op() == Op::Slice && y.attributes().integer("step") == 1 && y.attributes().dim("start").is_constant() &&
           y.attributes().dim("size").is_constant();
  };
  if (!is_static_slice(x)) return std::nullopt;
  xnn::Node node{.kind = Kind::Slice, .first = Sizes(x.rank())};
  for (const Dim& size : x.shape()) node.sizes.push_back(size.is_constant() ? size.constant() : 0);
  Value source = x;
  for (; is_static_slice(source) && fits_xnnpack(*graph_, source.operand(0).type()); source = source.operand(0)) {
    node.first[source.attributes().integer("axis")] += source.attributes().dim("start").constant();
  }
  return add_node(node, {slot(source)}, x.type());
}

std::optional<Slot> Translator::delegated_pad(Value x) {
  const Shape& before = x.attributes().dims("before");
  const Shape& after = x.attributes().dims("after");
  if (!is_static(before) || !is_static(after)) return std::nullopt;
  return add_node({.kind = Kind::Pad,
                   .factor = static_cast<float>(uniform_value(x.operand(1)).value()),
                   .first = evaluate(before, {}),
                   .sizes = evaluate(after, {})},
                  {slot(x.operand(0))}, x.type());
}

// A product with a row of ones for each axis that grows.
std::optional<Slot> Translator::delegated_broadcast(Value x) {
  Type type = x.operand(0).type();
  type.shape.insert(type.shape.begin(), x.rank() - type.rank(), 1);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (type.shape[axis] != x.size(axis) && !x.size(axis).is_constant()) return std::nullopt;
  }
  Slot result = view(slot(x.operand(0)), type);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (type.shape[axis] == x.size(axis)) continue;
    Sizes ones(x.rank(), 1);
    ones[axis] = (type.shape[axis] = x.size(axis)).constant();
    result = add_node({Kind::Multiply}, {result, filled(x.dtype(), ones, 1)}, type);
  }
  return result;
}

Slot Translator::delegated_concat(std::span<const Value> parts, int64_t axis) {
  if (parts.size() == 1) return slot(parts[0]);
  Type type = parts[0].type();
  for (const Value part : parts.subspan(1)) type.shape[axis] = type.shape[axis] + part.size(axis);
  const size_t count = std::min<size_t>(parts.size(), xnn::kMaxConcatParts);
  std::vector<Slot> inputs;
  for (size_t i = 0; i < count; ++i) {
    const size_t first = parts.size() * i / count;
    inputs.push_back(delegated_concat(parts.subspan(first, parts.size() * (i + 1) / count - first), axis));
  }
  return add_node({.kind = xnn::concatenation_of(count), .first = {axis}}, inputs, type);
}

std::optional<Slot> Translator::delegated(Value x) {
  if (const std::optional<Value> layer = exporting::channels_last_layer(x)) return delegated_layer(*layer, x.type());
  if (x.op() == Op::Quantize) return rounded(x.operand(0), exporting::rounding_of(x).value());
  if (x.op() == Op::Dequantize) return add_node({Kind::Convert}, {slot(x.operand(0))}, x.type());
  const std::vector<Value> operands = exporting::operands_of(x);
  const auto fits = [&](Value y) { return fits_xnnpack(x.graph(), y.type()); };
  if (!fits(x) || !std::ranges::all_of(operands, fits)) return std::nullopt;
  if (const std::optional<Slot> layer = x.op() == Op::Add ? delegated_bias(x) : std::nullopt) return layer;
  if (const std::optional<Value> total = absorbed_mean(x); total && fits(total->operand(0))) {
    if (total->attributes().integers("axes") != Sizes{x.rank() - 1}) return delegated_mean(*total);
  }
  if (const std::optional<Kind> kind = pointwise_kind(x)) return add_node({*kind}, broadcast_operands(x), x.type());
  switch (x.op()) {
    case Op::Clamp: return delegated_clamp(x);
    case Op::Maximum:
    case Op::Minimum: {
      const double bound = uniform_value(operands[1]).value_or(NAN);
      if (std::isnan(bound) || operands[0].shape() != x.shape()) return std::nullopt;
      xnn::Node node{Kind::Clamp};
      (x.op() == Op::Maximum ? node.min : node.max) = static_cast<float>(bound);
      return add_node(node, {slot(operands[0])}, x.type());
    }
    case Op::Softmax: return add_node({Kind::Softmax}, operand_slots(x), x.type());
    case Op::Sum: return delegated_sum(x);
    case Op::MatMul: return delegated_product(x);
    case Op::Permute:
      return add_node({.kind = Kind::Transpose, .first = x.attributes().integers("order")}, operand_slots(x), x.type());
    case Op::Broadcast: return delegated_broadcast(x);
    case Op::Slice: return delegated_slice(x);
    case Op::Pad: return delegated_pad(x);
    case Op::Concat: {
      const int64_t axis = x.attributes().integer("axis");
      const auto may_be_empty = [&](Value part) { return part.size(axis).bounds().min <= 0; };
      return std::ranges::any_of(operands, may_be_empty) ? std::nullopt
                                                         : std::optional(delegated_concat(operands, axis));
    }
    default: return std::nullopt;
  }
}

}  // namespace kiln::executorch
