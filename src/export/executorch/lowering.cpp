#include "export/executorch/lowering.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/elements.h"
#include "export/common/channels_last.h"
#include "export/common/decompositions.h"
#include "export/common/loops.h"
#include "export/common/patterns.h"
#include "formats/executorch/xnnpack.h"
#include "ir/windows.h"

namespace kiln::executorch {
namespace {

using namespace exporting;  // NOLINT(google-build-using-namespace)

bool fits(const Rewriting& at) {
  return fits_xnnpack(at.graph, at.node.type) &&
         std::ranges::all_of(at.operands, [&](Value x) { return fits_xnnpack(at.graph, x.type()); });
}

bool is_fixed(const Rewriting& at) {
  return is_static(at.node.type.shape) && std::ranges::all_of(at.operands, is_static, &Value::shape);
}

// The dtype in which the runtime's kernel for the node exists, and is accurate.
DType kernel_dtype(const Rewriting& at, bool is_delegated) {
  const Op op = at.node.op;
  const DType dtype = working_dtype(at);
  const bool computes = !has_trait(op, Trait::Leaf | Trait::Generator | Trait::MixedTypes) && op != Op::Broadcast &&
                        op != Op::Pad && op != Op::Where && op != Op::ScatterReduce && !only_moves(op);
  if (!computes) return dtype;
  if (dtype == DType::Bool) return is_logic(op) ? dtype : DType::Int32;
  const bool is_layer = op == Op::Conv || op == Op::ConvTranspose || op == Op::MatMul;
  const bool has_half = has_trait(op, Trait::Arithmetic | Trait::Comparison) ||
                        (dtype == DType::Float16 && (op == Op::Clamp || (is_layer && is_delegated)));
  return is_floating(dtype) && !has_half ? std::max(dtype, DType::Float32) : dtype;
}

bool is_deconvolution(const Rewriting& at) {
  const Window window = window_of(at.node.attributes, 2);
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t reach = (at.operands[1].size(axis + 2).constant() - 1) * window.dilation[axis];
    const Dim extra = deconvolution_extra(at.operands, at.node.attributes, axis);
    if (!extra.is_constant() || extra.constant() < 0 || extra.constant() >= window.stride[axis] ||
        window.pad_after[axis] < 0 || std::max(window.pad_before[axis], window.pad_after[axis]) > reach) {
      return false;
    }
  }
  return true;
}

std::optional<Value> lower_convolution(const Rewriting& at, Lowering lowering) {
  const Op op = at.node.op;
  const bool has_fixed_weights =
      op != Op::ConvWeightGrad && (is_constant_view(at.operands[1]) || is_narrow_constant(at.operands[1]));
  if (at.node.type.rank() == 3) return as_image_layer(at);
  if (at.node.type.rank() != 4) return decompose(at);
  if (!lowering.delegates) {
    const Window window = window_of(at.node.attributes, 2);
    if (op == Op::Conv && has_fixed_weights && window.pad_before == window.pad_after) return std::nullopt;
  } else if (fits(at)) {
    if (has_fixed_weights && (op == Op::Conv || is_deconvolution(at))) return std::nullopt;
    if (const std::optional<Value> result = is_fixed(at) ? convolution_by_taps(at) : std::nullopt) return result;
  }
  return decompose(at);
}

// The sum of each window, times `factor`. XNNPACK's own average turns NaN into -inf, but its convolution does not.
Value window_sums(Value x, const Window& window, const Sizes& kernel, double factor) {
  constexpr int64_t kMaxTaps = 25;  // of its fast depthwise kernels
  if (kernel[0] * kernel[1] > kMaxTaps && kernel[0] > 1 && kernel[1] > 1) {
    for (const int axis : {0, 1}) {
      Window narrow = window;
      narrow.stride[1 - axis] = 1;
      narrow.pad_before[1 - axis] = narrow.pad_after[1 - axis] = 0;
      x = window_sums(x, narrow, axis == 0 ? Sizes{kernel[0], 1} : Sizes{1, kernel[1]}, axis == 0 ? factor : 1);
    }
    return x;
  }
  const Sizes shape{x.size(1).constant(), 1, kernel[0], kernel[1]};
  const Value weights = constant(x.graph(), tensor_of(x.dtype(), shape, std::vector(element_count(shape), factor)));
  return x.graph().add(Op::Conv, {x, weights}, attributes_of(window).with("groups", shape[0]));
}

// XNNPACK's maximum drops NaN. The window's negated sum has it, and otherwise rectifies to zero.
Value max_pool_keeping_nan(Value x, const Attributes& attributes, const Sizes& kernel) {
  const Value sums = window_sums(is_rectified(x) ? x : clamp(x, 0, 1), window_of(attributes, 2), kernel, -1);
  return mark_legal(Op::MaxPool, std::vector{x}, attributes) + clamp(sums, 0, HUGE_VAL);
}

std::optional<Value> lower_pool(const Rewriting& at, bool is_delegated) {
  if (is_legal(at.node)) return std::nullopt;
  const Value x = at.operands[0];
  const std::optional<Attributes> regular = is_delegated ? regular_pool(at) : std::nullopt;
  if (!regular || x.rank() > 4 || !x.size(1).is_constant()) return decompose_pooling(at);
  if (x.rank() == 3)
    return as_image_layer({at.graph, at.id, at.graph.add(at.node.op, {x}, *regular).node(), at.operands});
  const Window window = window_of(*regular, 2);
  const Sizes kernel = evaluate(regular->dims("kernel"), {});
  if (kernel == Sizes{1, 1} && window.stride == kernel) return x;
  if (at.node.op == Op::AvgPool) {
    if (is_padded(*regular) && !regular->flag("count_padding")) return decompose_pooling(at);
    const double factor = 1 / static_cast<double>(element_count(kernel));
    if (!held_in_bytes(x)) return window_sums(x, window, kernel, factor);
    const Sizes shape{x.size(1).constant(), 1, kernel[0], kernel[1]};
    return at.graph.add(Op::Conv, {x, uniform_bytes(at.graph, shape, factor)},
                        attributes_of(window).with("groups", shape[0]));
  }
  for (int axis = 0; axis < 2; ++axis) {
    if (window.dilation[axis] > 1 || window.stride[axis] > kernel[axis] || window.pad_after[axis] >= kernel[axis]) {
      return decompose_pooling(at);
    }
  }
  if (held_in_bytes(x)) return mark_legal(Op::MaxPool, std::vector{x}, *regular);
  return max_pool_keeping_nan(x, *regular, kernel);
}

Value lower_average_gradient(const Rewriting& at, bool is_delegated) {
  const Attributes& attributes = at.node.attributes;
  if (!is_delegated || !has_taps(at) || attributes.has("divisor") || attributes.flag("ceil"))
    return decompose_pooling(at);
  const bool is_even = attributes.flag("count_padding") || window_of(attributes, 2).pad_before == Sizes{0, 0};
  return is_even ? average_gradient_by_taps(at) : decompose_pooling(at);
}

// Packing a large second operand on every call costs more than a product with a few rows does.
std::optional<Value> lower_delegated_product(Value a, Value b) {
  constexpr int64_t kFewRows = 8;
  constexpr int64_t kManyColumns = 256;
  const bool is_thin =
      a.rank() == 2 && b.rank() == 2 && a.size(0).bounds().max <= kFewRows && b.size(1).bounds().min >= kManyColumns;
  if (!is_thin || b.op() != Op::Permute || b.operand(0).op() != Op::State) return std::nullopt;
  return transpose(matmul(b.operand(0), transpose(a)));
}

// The portable kernels take two matrices, or two equal stacks of them.
std::optional<Value> lower_portable_product(Value a, Value b, const Shape& shape) {
  const auto leading = [&](size_t count) { return product(std::span(shape).first(shape.size() - count)); };
  if (shape.size() == 2 || (a.rank() == 3 && b.rank() == 3 && a.size(0) == b.size(0))) return std::nullopt;
  if (b.rank() == 2) return reshape(matmul(reshape(a, {leading(1), a.size(-1)}), b), shape);
  const auto stacked = [&](Value x) {
    return reshape(broadcast(x, broadcast_factor_shape(x, shape)), {leading(2), x.size(-2), x.size(-1)});
  };
  return reshape(matmul(stacked(a), stacked(b)), shape);
}

// The runtime's sort is not stable, so a second one puts each run of equals in the order of its positions.
Value stable_sort(const Rewriting& at) {
  const int64_t axis = at.node.attributes.integer("axis");
  const Dim size = at.operands[0].size(axis);
  const Value order = mark_legal(at);
  const Value sorted = gather(at.operands[0], order, axis);
  const Value before = take(sorted, maximum(iota(at.graph, size) - 1, 0), axis);
  const Value starts_run = not_equal(sorted, before) & ~(is_nan(sorted) & is_nan(before));
  const Value keys = along(Op::CumSum, cast(starts_run, DType::Int64), axis) * size + order;
  return gather(order, mark_legal(Op::ArgSort, std::vector{keys}, at.node.attributes.with("descending", flag(false))),
                axis);
}

// XNNPACK has no erf, but gelu(x) / x is the normal distribution. The tiny terms give it its limit at zero.
Value gelu_grad_by_gelu(Value x) {
  constexpr double kTiny = 1e-30;
  x = clamp(x, -12, 12);
  const Value square = x * x;
  const Value distribution = (unary(Op::Gelu, x) * x + kTiny / 2) / (square + kTiny);
  return distribution +
         mark_legal(Op::Exp, std::vector{square * -0.5}) * x * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
}

std::optional<Value> lower_power(const Rewriting& at) {
  const Value x = at.operands[0];
  const std::optional<double> exponent = uniform_value(at.operands[1]);
  if (!is_floating(x.dtype())) return decompose(at);
  if (exponent != 2 && exponent != 3) return std::nullopt;
  return broadcast(exponent == 2 ? x * x : x * x * x, at.node.type.shape);
}

// The kernel takes its filling as a number.
Value pad_with_tensor(const Rewriting& at) {
  const auto padded = [&](Value x) {
    return pad(x, at.node.attributes.dims("before"), at.node.attributes.dims("after"), 0);
  };
  return where(padded(full(at.graph, {DType::Bool, at.operands[0].shape()}, 1)), padded(at.operands[0]),
               at.operands[1]);
}

// These kernels take no empty tensor, so an axis that is empty on some call gets one element for that call.
// An extreme of nothing is still refused, as in PyTorch.
std::optional<Value> with_filled_axes(const Rewriting& at) {
  if (is_legal(at.node)) return std::nullopt;
  const Op op = at.node.op;
  std::vector<Value> operands(at.operands.begin(), at.operands.end());
  const Value x = operands[0];
  const Shape none(x.rank(), 0);
  Shape added = none;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool is_filled = op == Op::Take ? axis == at.node.attributes.integer("axis")
                                          : op == Op::Prod || at.node.type.shape[axis] == x.size(axis);
    if (is_filled && x.size(axis).bounds().min <= 0) added[axis] = max(1 - x.size(axis), 0);
  }
  if (added == none) return std::nullopt;
  operands[0] = pad(x, none, added, 1);
  Value result = mark_legal(op, operands, at.node.attributes);
  for (int axis = 0; axis < result.rank(); ++axis) result = slice(result, axis, 0, at.node.type.shape[axis]);
  return result;
}

bool is_bilinear(const Rewriting& at) {
  return at.node.type.rank() == 4 && at.node.attributes.text("mode") == "linear" && resizes_by_ratio(at) &&
         is_static(at.node.attributes.dims("size"));
}

std::optional<Value> lower_node(const Rewriting& at, Lowering lowering) {
  const Op op = at.node.op;
  const DType dtype = working_dtype(at);
  const bool is_delegated = lowering.delegates && fits(at);
  if (kernel_dtype(at, is_delegated) != dtype) return computed_in(at, kernel_dtype(at, is_delegated));
  switch (op) {
    case Op::Random:
    case Op::CumProd:
    case Op::UpdateSlice:
    case Op::MaxPoolIndex:
    case Op::MaxPoolGrad:
    case Op::NonMaxSuppression: return decompose(at);
    case Op::Conv:
    case Op::ConvTranspose:
    case Op::ConvWeightGrad: return lower_convolution(at, lowering);
    case Op::MaxPool:
    case Op::AvgPool: return lower_pool(at, is_delegated);
    case Op::AvgPoolGrad: return lower_average_gradient(at, is_delegated);
    case Op::MatMul:
      if (const std::optional<Value> deeper = is_delegated ? std::nullopt : product_with_depth(at)) return deeper;
      return is_delegated ? lower_delegated_product(at.operands[0], at.operands[1])
                          : lower_portable_product(at.operands[0], at.operands[1], at.node.type.shape);
    case Op::ArgSort: return is_legal(at.node) ? std::nullopt : std::optional(stable_sort(at));
    case Op::Prod:
    case Op::Max:
    case Op::Min:
    case Op::ArgMax:
    case Op::ArgMin:
    case Op::Take: return with_filled_axes(at);
    case Op::Quantize:
    case Op::Dequantize: return decompose_if(!is_legal(at.node), at);
    case Op::Reshape:  // only `as_image_layer` reshapes narrow weights
      return is_narrow_constant(at.operands[0]) ? std::optional(as_image_weights(at.operands[0])) : std::nullopt;
    case Op::Pow: return lower_power(at);
    case Op::Pad: return uniform_value(at.operands[1]) ? std::nullopt : std::optional(pad_with_tensor(at));
    case Op::Rem:
    case Op::Clamp: return decompose_if(!is_floating(dtype), at);
    case Op::Gelu:
    case Op::GeluTanh:
    case Op::LogSoftmax: return decompose_if(dtype != DType::Float32, at);
    case Op::HardSwish: return decompose_if(!is_delegated, at);
    case Op::Resize: return decompose_if(!is_delegated || !is_bilinear(at), at);
    case Op::GeluGrad: return is_delegated ? gelu_grad_by_gelu(at.operands[0]) : decompose(at);
    case Op::Softmax: {
      const int last = at.node.type.rank() - 1;
      if (at.node.attributes.flag("safe")) return unsafe_softmax(at);
      if (is_delegated && at.node.attributes.integer("axis") != last) return on_other_axis(at, last);
      return decompose_if(dtype != DType::Float32, at);
    }
    default: return decompose_if(info(op).expand != nullptr, at);
  }
}

}  // namespace

Dim deconvolution_extra(std::span<const Value> operands, const Attributes& attributes, int axis) {
  const Window window = window_of(attributes, 2);
  return attributes.dims("size")[axis] + window.pad_before[axis] + window.pad_after[axis] -
         (operands[0].size(axis + 2) - 1) * window.stride[axis] -
         (operands[1].size(axis + 2) - 1) * window.dilation[axis] - 1;
}

bool fits_xnnpack(const Graph& graph, const Type& type) {
  if ((type.dtype != DType::Float32 && type.dtype != DType::Float16) || type.rank() > xnn::kMaxRank) return false;
  Sizes least;
  Sizes most;
  for (const Symbol& symbol : graph.symbols) {
    least.push_back(std::max<int64_t>(symbol.min, 1));
    most.push_back(symbol.max == kUnbounded ? least.back() : symbol.max);
  }
  // It cannot compute with an empty tensor, which a size that is left over or comes from the data may give.
  return std::ranges::none_of(type.shape, [&](const Dim& size) {
    return depends_on_data(graph, size) || size.evaluate(least) <= 0 || size.evaluate(most) <= 0;
  });
}

bool has_taps(const Rewriting& at) {
  return fits(at) && is_fixed(at) && at.node.type.rank() == 4 && !at.node.attributes.has("adaptive");
}

RewriteRule lowering_rule(Lowering lowering) {
  return [lowering](const Rewriting& at) { return lower_node(at, lowering); };
}

Graph lower_method(Graph graph, Lowering lowering, Refusals& refusals) {
  graph = with_legal_quantization(graph, lowering.delegates, refusals);
  refusals.throw_if_any();
  if (lowering.delegates && lowering.trains) graph = choose_by_multiplying(graph);
  graph = lower(without_stacking(graph), lowering_rule(lowering), refusals);
  refusals.throw_if_any();
  graph = with_constants_folded(graph);
  return lowering.delegates ? sink_permutations(graph) : graph;
}

}  // namespace kiln::executorch
