#include <algorithm>
#include <cfloat>
#include <cmath>

#include "export/common/decompositions.h"
#include "export/common/dequantization.h"
#include "export/common/patterns.h"
#include "export/litert/litert.h"
#include "ir/quantized.h"
#include "ir/windows.h"

namespace kiln::litert {
namespace {

using namespace exporting;

// LiteRT's remainder has the divisor's sign, so it is given two operands of one sign: negative, which cannot overflow.
Value remainder(Value a, Value b) {
  const auto negative = [](Value x) { return where(x > 0, -x, x); };
  const Value rest = mark_legal(Op::Rem, std::vector{negative(a), negative(b)}, {{"same_signs", flag(true)}});
  return where(a > 0, -rest, rest);
}

// It cannot divide int64. Each round finds some twenty more bits of the quotient in float32.
Value long_quotient(Value a, Value b) {
  const Value multiple = a - remainder(a, b);
  const auto estimate = [&](Value rest) {
    return cast(unary(Op::Round, cast(rest, DType::Float32) / cast(b, DType::Float32)), DType::Int64);
  };
  Value quotient = estimate(multiple);
  for (int round = 0; round < 2; ++round) quotient = quotient + estimate(multiple - quotient * b);
  return quotient;
}

// Its one bitwise operator is the exclusive or of int32, and a + b = (a ^ b) + 2 * (a & b).
std::optional<Value> lower_bitwise(Op op, Value a, Value b) {
  if (a.dtype() == DType::Bool) return op == Op::Xor ? std::optional(not_equal(a, b)) : std::nullopt;
  const auto wide = [](Value x) { return cast(x, DType::Int64); };
  if (a.dtype() == DType::Int32) {
    if (op == Op::Xor) return std::nullopt;
    const Value differing = wide(binary(Op::Xor, a, b));
    return cast((wide(a) + wide(b) + (op == Op::Or ? differing : -differing)) / 2, DType::Int32);
  }
  const Dim base = int64_t{1} << 32;
  const auto low = [](Value x) { return cast(x, DType::Int32); };
  const auto as_unsigned = [&](Value half) { return where(half < 0, wide(half) + base, wide(half)); };
  const auto high = [&](Value x) { return low((x - as_unsigned(low(x))) / base); };
  return wide(binary(op, high(a), high(b))) * base + as_unsigned(binary(op, low(a), low(b)));
}

// Its maximum and minimum give the second operand where either is NaN.
std::optional<Value> lower_extreme(const Rewriting& at) {
  const Value a = at.operands[0];
  const Value b = at.operands[1];
  const auto is_number = [](Value x) { return !std::isnan(uniform_value(x).value_or(NAN)); };
  if (is_number(a)) return std::nullopt;
  if (is_number(b)) return binary(at.node.op, b, a);
  return where((at.node.op == Op::Maximum ? b > a : b < a) | is_nan(b), b, a);
}

// Its one sort is stable, and descends along the last axis.
std::optional<Value> lower_sort(const Rewriting& at) {
  const Value x = at.operands[0];
  if (at.node.attributes.integer("axis") != x.rank() - 1) return on_other_axis(at, x.rank() - 1);
  if (is_floating(x.dtype()) && !is_legal(at.node)) return sort_in_two_passes(at);
  if (at.node.attributes.flag("descending")) return std::nullopt;
  return mark_legal(Op::ArgSort, std::vector{is_floating(x.dtype()) ? -x : -1 - x},
                    at.node.attributes.with("descending", flag(true)));
}

// Its scatter only sums, so each row instead takes from the last index that names it.
std::optional<Value> lower_put(const Rewriting& at) {
  const Value x = at.operands[0];
  const Value indices = at.operands[1];
  const int64_t axis = at.node.attributes.integer("axis");
  if (at.node.attributes.flag("accumulate")) return axis == 0 ? std::nullopt : std::optional(on_other_axis(at, 0));
  if (indices.size(0) == 1) return std::nullopt;
  const Value none = full(at.graph, {DType::Int32, {x.size(axis)}}, -1);
  const Value last =
      mark_legal(Op::ScatterReduce, std::vector{none, indices, cast(iota(at.graph, indices.size(0)), DType::Int32)},
                 {{"axis", int64_t{0}}, {"reduction", std::string("max")}});
  // With a row after the last, there is one to take even when there are no indices.
  const Value rows = concat({at.operands[2], slice(x, axis, 0, min(x.size(axis), 1))}, axis);
  return where(spread(last >= 0, static_cast<int>(axis), x.rank()),
               take(rows, cast(maximum(last, 0), DType::Int64), axis), x);
}

// The same layer with no padding of its own.
Value after_padding(Value layer, double filler) {
  const Window window = window_of(layer.attributes(), 2);
  std::vector<Value> operands{pad(layer.operand(0), {0, 0, window.pad_before[0], window.pad_before[1]},
                                  {0, 0, window.pad_after[0], window.pad_after[1]}, filler)};
  if (layer.op() == Op::Conv) operands.push_back(layer.operand(1));
  return layer.graph().add(layer.op(), operands,
                           with_window(layer.attributes(), {window.stride, window.dilation, {0, 0}, {0, 0}}));
}

std::optional<Value> lower_convolution(const Rewriting& at) {
  const int rank = at.node.type.rank();
  if (rank != 4) return rank == 3 ? as_image_layer(at) : decompose(at);
  if (!is_padded(at.node.attributes) || is_padded_same(at.copy())) return std::nullopt;
  return after_padding(at.copy(), 0);
}

// The kernel gives every place that a tap reaches, and the result is cut from that.
std::optional<Value> lower_transposed(const Rewriting& at) {
  if (is_legal(at.node)) return std::nullopt;
  if (at.node.type.rank() == 3) return as_image_layer(at);
  const Window window = window_of(at.node.attributes, at.node.type.rank() - 2);
  if (window.dilation != Sizes{1, 1} || at.node.attributes.integer("groups") != 1) return decompose(at);
  Shape reach;
  for (int axis = 2; axis < 4; ++axis) {
    reach.push_back((at.operands[0].size(axis) - 1) * window.stride[axis - 2] + at.operands[1].size(axis));
  }
  const Attributes whole = attributes_of({window.stride, window.dilation, {0, 0}, {0, 0}});
  Value x = mark_legal(Op::ConvTranspose, at.operands, whole.with("groups", int64_t{1}).with("size", reach));
  for (int axis = 2; axis < 4; ++axis) {
    const Dim& size = at.node.type.shape[axis];
    Shape after(4, 0);
    after[axis] = max(size + window.pad_before[axis - 2] - reach[axis - 2], 0);
    x = slice(pad(x, Shape(4, 0), after, 0), axis, window.pad_before[axis - 2], size);
  }
  return x;
}

// Only a rounded value has a least one, and it has no NaN.
std::optional<double> least_value(Value x) {
  while (x.op() == Op::Reshape || x.op() == Op::Permute) x = x.operand(0);
  const std::optional<Rounding> rounding = x.op() == Op::Dequantize ? rounding_of(x) : std::nullopt;
  if (!rounding) return std::nullopt;
  return static_cast<float>(-rounding->unsigned_zero_point()) * rounding->scale;
}

std::optional<Value> lower_pool(const Rewriting& at) {
  const Op op = at.node.op;
  if (is_legal(at.node)) {
    if (!is_padded(at.node.attributes)) return std::nullopt;
    if (!at.node.attributes.flag("count_padding") && is_padded_same(at.copy())) return std::nullopt;
    return after_padding(at.copy(), op == Op::MaxPool ? least_value(at.operands[0]).value_or(-HUGE_VAL) : 0);
  }
  const std::optional<Attributes> regular = regular_pool(at);
  if (!regular || at.node.type.rank() != 4 || !is_floating(at.node.type.dtype) ||
      window_of(*regular, 2).dilation != Sizes{1, 1}) {
    return decompose_pooling(at);
  }
  const Value pool = at.graph.add(op, at.operands, *regular);
  if (op == Op::MaxPool && least_value(at.operands[0])) return mark_legal(op, at.operands, *regular);
  if (op == Op::MaxPool) return keeping_nan({at.graph, at.id, pool.node(), at.operands});
  const bool fits = !is_padded(*regular) || regular->flag("count_padding") || is_padded_same(pool);
  return fits ? mark_legal(op, at.operands, *regular) : decompose_pooling(at);
}

bool has_composite(const Rewriting& at) {
  const Attributes& attributes = at.node.attributes;
  const bool is_real = is_floating(at.node.type.dtype);
  switch (at.node.op) {
    case Op::Gelu:
    case Op::GeluTanh:
    case Op::HardSwish: return true;
    case Op::Clamp:
      return is_real && attributes.real("min") == 0 &&
             (attributes.real("max") == 6 || attributes.real("max") == HUGE_VAL);
    case Op::Softmax:
    case Op::LogSoftmax: return attributes.integer("axis") == at.node.type.rank() - 1;
    case Op::Resize:
      return is_real && at.node.type.rank() == 4 && attributes.text("mode") != "cubic" && resizes_by_ratio(at);
    case Op::ScatterReduce: return is_legal(at.node);
    default: return false;
  }
}

}  // namespace

bool is_padded_same(Value layer) {
  const Window window = window_of(layer.attributes(), 2);
  for (int axis = 2; axis < 4; ++axis) {
    const Dim taps = layer.op() == Op::Conv ? layer.operand(1).size(axis) : layer.attributes().dims("kernel")[axis - 2];
    const Dim size = layer.operand(0).size(axis);
    const Dim count = ceil_divide(size, window.stride[axis - 2]);
    const Dim total = (count - 1) * window.stride[axis - 2] + (taps - 1) * window.dilation[axis - 2] + 1 - size;
    if (count != layer.size(axis) || floor_divide(max(total, 0), 2) != window.pad_before[axis - 2]) return false;
  }
  return true;
}

std::optional<Value> lower_node(const Rewriting& at) {
  const Op op = at.node.op;
  const DType dtype = working_dtype(at);
  require<UnsupportedError>(at.node.type.dtype != DType::Float64 || at.operands.empty(), "it has no float64 operators");
  if (widened_dtype(at) != dtype) return computed_in(at, widened_dtype(at));
  const bool is_real = is_floating(dtype);
  const bool meets_nan = is_real && !is_legal(at.node);
  if (is_seldom_built_in(op)) return decompose(at);
  switch (op) {
    case Op::Erf:
    case Op::UpdateSlice: return decompose(at);
    case Op::Abs:
    case Op::Pow: return decompose_if(!is_real, at);
    case Op::Not: return decompose_if(dtype != DType::Bool, at);
    case Op::Div:
      return dtype == DType::Int64 ? std::optional(long_quotient(at.operands[0], at.operands[1])) : std::nullopt;
    case Op::Rem:
      if (at.node.attributes.flag("same_signs")) return std::nullopt;
      return remainder(at.operands[0], at.operands[1]);
    case Op::And:
    case Op::Or:
    case Op::Xor: return lower_bitwise(op, at.operands[0], at.operands[1]);
    case Op::ArgMax:
    case Op::ArgMin:
      if (dtype == DType::Int64) return decompose(at);
      [[fallthrough]];
    case Op::Max:
    case Op::Min: return meets_nan ? std::optional(keeping_nan(at)) : std::nullopt;
    case Op::Exp:  // XNNPACK's drops NaN
      return meets_nan ? std::optional(mark_legal(at) + clamp(at.operands[0], 0, 6) * 0) : std::nullopt;
    case Op::Log:  // XNNPACK's is finite at infinity and at NaN
      return meets_nan ? std::optional(mark_legal(at) + clamp(at.operands[0] - FLT_MAX, 0, HUGE_VAL)) : std::nullopt;
    case Op::Rsqrt:  // XNNPACK's is NaN at zero
      if (!meets_nan || is_guarded(at.operands[0])) return std::nullopt;
      return where(equal(at.operands[0], 0), 1 / at.operands[0], mark_legal(at));
    case Op::Maximum:
    case Op::Minimum: return is_real ? lower_extreme(at) : std::nullopt;
    case Op::Quantize: return decompose_if(!is_legal(at.node), at);
    case Op::Dequantize:
      if (format_in(at.node.attributes) == Format::BFloat16) return decompose(at);
      return is_legal(at.node) ? std::nullopt : std::optional(lower_dequantize(at));
    case Op::ArgSort: return lower_sort(at);
    case Op::Put: return lower_put(at);
    case Op::MatMul:
      if (is_real) return std::nullopt;
      return reshape(sum(unsqueeze(at.operands[0], -1) * unsqueeze(at.operands[1], -3), {-2}), at.node.type.shape);
    case Op::Conv: return lower_convolution(at);
    case Op::ConvTranspose: return lower_transposed(at);
    case Op::MaxPool:
    case Op::AvgPool: return lower_pool(at);
    case Op::Softmax:
      if (at.node.attributes.flag("safe")) return unsafe_softmax(at);
      [[fallthrough]];
    default: return decompose_if(info(op).expand != nullptr && !has_composite(at), at);
  }
}

}  // namespace kiln::litert
