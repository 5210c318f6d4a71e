#include <algorithm>
#include <cmath>

#include "export/common/decompositions.h"
#include "export/common/dequantization.h"
#include "export/common/patterns.h"
#include "export/stablehlo/stablehlo.h"
#include "ir/windows.h"

namespace kiln::stablehlo {
namespace {

using namespace exporting;

bool has_fixed_sizes(const Rewriting& at) {
  return symbols_of(at.node).empty() && std::ranges::all_of(at.operands, is_static, &Value::shape);
}

// All but the batch.
bool has_fixed_images(const Rewriting& at) {
  const Shape& shape = at.operands[0].shape();
  return is_static({shape.begin() + 1, shape.end()}) &&
         std::ranges::all_of(at.operands.subspan(1), is_static, &Value::shape);
}

// IREE fails to compile an axis with one place for the window and some of the image left over.
bool has_lone_window(const Rewriting& at, const Attributes& settings, const Shape& kernel) {
  const Window window = window_of(settings, kernel.size());
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const Dim slack = window_slack(window, axis, at.operands[0].shape()[axis + 2], kernel[axis]);
    if (at.node.type.shape[axis + 2] == 1 && slack != 0) return true;
  }
  return false;
}

// IREE has fast code for dense and depthwise layers on images of a fixed size, and faster still for products.
std::optional<Value> lower_convolution(const Rewriting& at) {
  const Value weights = at.operands[1];
  const int64_t groups = at.node.attributes.integer("groups");
  // Its depthwise code needs a fixed batch too.
  const bool is_depthwise = weights.size(1) == 1 && weights.size(0) == groups && has_fixed_sizes(at);
  const Shape kernel = weights.shape().without_first(2);
  if (weights.rank() > 4 || product(kernel) == 1 || !(groups == 1 || is_depthwise) || !has_fixed_images(at) ||
      has_lone_window(at, at.node.attributes, kernel)) {
    return convolution_as_product(at);
  }
  return weights.rank() == 3 ? std::optional(as_image_layer(at)) : std::nullopt;
}

std::optional<Value> lower_pool(const Rewriting& at) {
  if (is_legal(at.node)) return std::nullopt;
  const std::optional<Attributes> regular = has_fixed_sizes(at) ? regular_pool(at) : std::nullopt;
  if (!regular || at.node.type.rank() != 4 || !is_floating(at.node.type.dtype)) return decompose_pooling(at);
  if (at.node.op == Op::AvgPool && is_padded(*regular) && !regular->flag("count_padding")) return decompose_pooling(at);
  if (has_lone_window(at, *regular, regular->dims("kernel"))) return decompose_pooling(at);
  return mark_legal(at.node.op, at.operands, *regular);
}

std::optional<Value> lower_put(const Rewriting& at) {
  if (is_legal(at.node)) return std::nullopt;
  if (at.node.attributes.integer("axis") != 0) return on_other_axis(at, 0);
  // IREE trusts a scatter's indices, and the device may get here before the host has seen their check fail.
  const Value safe = maximum(minimum(at.operands[1], at.operands[0].size(0) - 1), 0);
  return mark_legal(at.node.op, std::vector{at.operands[0], safe, at.operands[2]}, at.node.attributes);
}

// A product takes no broadcast, and is fastest with one batch axis or none.
std::optional<Value> lower_product(const Rewriting& at) {
  const Value a = at.operands[0];
  const Value b = at.operands[1];
  const Shape& shape = at.node.type.shape;

  if (b.rank() == 2) {
    if (a.rank() == 2) return std::nullopt;
    return reshape(matmul(reshape(a, {product(shape.without_last(2)) * a.size(-2), a.size(-1)}), b), shape);
  }
  if (is_legal(at.node)) return std::nullopt;
  std::vector<Value> factors;
  for (const Value x : at.operands) factors.push_back(broadcast(x, broadcast_factor_shape(x, shape)));
  return mark_legal(Op::MatMul, factors);
}

std::optional<Value> lower_power(const Rewriting& at) {
  constexpr double kMaxSquaredExponent = 16;
  const double exponent = uniform_value(at.operands[1]).value_or(-1);
  const bool is_small = exponent >= 0 && exponent <= kMaxSquaredExponent && exponent == std::floor(exponent);
  if (!is_small && is_floating(at.node.type.dtype)) return std::nullopt;
  return power_by_squaring(at.operands[0], at.operands[1]);
}

// IREE drops a choice between a value and itself, which would undo the barriers around that value.
std::optional<Value> lower_choice(const Rewriting& at) {
  const std::span options = at.operands.last(2);
  return options[0].id() == options[1].id() ? std::optional(broadcast(options[0], at.node.type.shape)) : std::nullopt;
}

// IREE folds a conversion into the product after it as if it were signed, which makes true -1.
std::optional<Value> lower_cast(const Rewriting& at) {
  const Value x = at.operands[0];
  const DType dtype = at.node.type.dtype;
  if (x.dtype() != DType::Bool || !is_floating(dtype)) return std::nullopt;
  return where(x, scalar(x.graph(), dtype, 1.0), scalar(x.graph(), dtype, 0.0));
}

// IREE unpacks only a whole constant well, so rows of one are unpacked as arithmetic.
std::optional<Value> lower_take(const Rewriting& at) {
  const Value table = at.operands[0];
  const bool is_packed = is_widening(table) && table.operand(0).shape() != table.shape();
  if (!is_packed || at.node.attributes.integer("axis") == table.rank() - 1) return std::nullopt;
  const Value rows = at.graph.add(Op::Take, {table.operand(0), at.operands[1]}, at.node.attributes);
  return info(Op::Dequantize).expand(std::vector{rows}, table.attributes());
}

}  // namespace

std::optional<Value> lower_node(const Rewriting& at) {
  const Op op = at.node.op;
  const DType dtype = working_dtype(at);
  // Half precision is rounded once for each operator, as PyTorch does it.
  if (op != Op::Pad && widened_dtype(at) != dtype) return computed_in(at, widened_dtype(at));
  if (is_seldom_built_in(op)) return decompose(at);
  switch (op) {
    case Op::Cond: return std::nullopt;
    case Op::ArgMax:
    case Op::ArgMin:
    case Op::CumSum:
    case Op::ConvTranspose: return decompose(at);
    case Op::Flip: return decompose_if(!has_fixed_sizes(at), at);
    case Op::UpdateSlice: return decompose_if(!has_fixed_sizes(at) || at.node.attributes.integer("step") > 1, at);
    case Op::Rem:
    case Op::Sin:
    case Op::Cos:
      require<UnsupportedError>(dtype != DType::Float64, "IREE has no float64 sine, cosine or remainder");
      return std::nullopt;
    case Op::Tanh: return decompose_if(dtype == DType::Float64, at);
    case Op::Atan2:
      return decompose_if(uniform_value(at.operands[1]) != 1, at);  // IREE's is NaN at zeros and infinities
    case Op::Pow: return lower_power(at);
    case Op::Cast: return lower_cast(at);
    case Op::Maximum:
    case Op::Minimum:
    case Op::Where: return lower_choice(at);
    case Op::ArgSort:
      return is_floating(dtype) && !is_legal(at.node) ? std::optional(sort_in_two_passes(at)) : std::nullopt;
    case Op::Dequantize: return is_widening(at.copy()) ? std::nullopt : std::optional(lower_dequantize(at));
    case Op::Take: return lower_take(at);
    case Op::Put: return lower_put(at);
    case Op::ScatterReduce: return at.node.type.rank() > 1 ? flat_indexing(at) : lower_put(at);
    case Op::MatMul: return lower_product(at);
    case Op::Conv: return lower_convolution(at);
    case Op::MaxPool:
    case Op::AvgPool: return lower_pool(at);
    case Op::Softmax: return at.node.attributes.flag("safe") ? unsafe_softmax(at) : decompose(at);
    default: return decompose_if(info(op).expand != nullptr, at);
  }
}

}  // namespace kiln::stablehlo
