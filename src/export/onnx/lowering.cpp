#include <algorithm>
#include <cmath>

#include "export/common/decompositions.h"
#include "export/onnx/onnx.h"
#include "export/onnx/quantized.h"
#include "ir/windows.h"

namespace kiln::onnx {
namespace {

using namespace exporting;

// The dtype in which ONNX Runtime has a kernel for the node. It widens float16 by itself.
DType kernel_dtype(const Rewriting& at) {
  const Op op = at.node.op;
  const DType dtype = working_dtype(at);
  if (has_trait(op, Trait::Leaf | Trait::Generator | Trait::MixedTypes) || only_moves(op)) return dtype;
  if (dtype == DType::Bool && (is_logic(op) || op == Op::Broadcast)) return dtype;
  if (dtype < DType::Int32) return DType::Int32;
  const bool lacks_half = op == Op::Put || op == Op::Scatter || op == Op::ScatterReduce || op == Op::CumSum ||
                          op == Op::CumProd || op == Op::Log1p || op == Op::Expm1 || op == Op::Atan2 ||
                          op == Op::Sigmoid || op == Op::Sum || op == Op::Prod;
  return dtype == DType::BFloat16 || (dtype == DType::Float16 && lacks_half) ? DType::Float32 : dtype;
}

bool lacks_float64(Op op) {
  using enum Op;
  constexpr Op kSingleOnly[] = {Tan,   Asin, Acos, Atan,     Sinh,      Cosh,      Asinh, Acosh,
                                Atanh, Erf,  Gelu, GeluTanh, HardSwish, Attention, Resize};
  return has_trait(op, Trait::Convolution | Trait::Pooling) || std::ranges::count(kSingleOnly, op) > 0;
}

std::optional<Value> lower_pool(const Rewriting& at) {
  if (is_legal(at.node)) return std::nullopt;
  const std::optional<Attributes> regular = regular_pool(at);
  if (!regular || !is_floating(at.node.type.dtype)) return decompose_pooling(at);
  const Window window = window_of(*regular, at.node.type.rank() - 2);
  for (size_t axis = 0; axis < window.stride.size(); ++axis) {
    const bool is_dilated_average = at.node.op == Op::AvgPool && window.dilation[axis] > 1;
    if (is_dilated_average || window.pad_after[axis] >= regular->dims("kernel")[axis].constant())
      return decompose_pooling(at);
  }
  const bool holds_no_nan = at.operands[0].op() == Op::Dequantize && rounding_of(at.operands[0]);
  if (at.node.op == Op::AvgPool || holds_no_nan) return mark_legal(at.node.op, at.operands, *regular);
  const Value pool = at.graph.add(Op::MaxPool, at.operands, *regular);
  return keeping_nan({at.graph, at.id, pool.node(), at.operands});
}

// TopK gives NaN no place in its order. In float64 there is room for it above float32's infinity.
Value sort_keeping_nan(const Rewriting& at) {
  const Value x = at.operands[0];
  const auto order_of = [&](Value keys) { return mark_legal(Op::ArgSort, std::vector{keys}, at.node.attributes); };
  if (x.dtype() == DType::Float64) return sort_in_two_passes(at);
  return order_of(where(is_nan(x), 0x1p130, minimum(cast(x, DType::Float64), 0x1p129)));
}

// OpenVINO narrows int64 without a word, to int32 or float32, and would then draw only zeros.
Value checked_random(const Rewriting& at) {
  const Value large = binary(Op::And, slice(at.operands[0], 0, 1, 1), Dim(1)) + Dim((1 << 30) + 1);
  require_true(reshape(equal(binary(Op::Rem, large * large - 1, large), large - 1), {}),
               "Random numbers need 64-bit integers");
  return decompose_random(at);
}

bool has_composite(const Rewriting& at, int opset) {
  const Node& node = at.node;
  switch (node.op) {
    case Op::Cond:
    case Op::Quantize:
    case Op::Dequantize:
    case Op::Clamp:
    case Op::LogSoftmax: return true;
    case Op::HardSwish: return opset >= 14;
    case Op::LayerNorm: return opset >= 17 && node.type.dtype != DType::Float64;  // its statistics are float32
    case Op::Gelu:
    case Op::GeluTanh: return opset >= 20;
    case Op::Attention: return opset >= 23 && node.type.rank() == 4 && at.operands.size() == 3;
    case Op::Resize:
      return is_floating(node.type.dtype) && resizes_by_ratio(at) &&
             (node.attributes.text("mode") != "cubic" || node.type.rank() == 4);
    default: return false;
  }
}

std::optional<Value> lower_node(const Rewriting& at, int opset) {
  const Op op = at.node.op;
  const DType dtype = working_dtype(at);
  const auto require_opset = [&](int needed) {
    require<UnsupportedError>(opset >= needed, "it needs opset {}, and this file's is {}", needed, opset);
  };
  if (const std::optional<Value> narrow = lower_quantized(at)) return narrow;
  if (kernel_dtype(at) != dtype) return computed_in(at, kernel_dtype(at));
  if (dtype == DType::Float64 && lacks_float64(op)) return decompose(at);
  const bool meets_nan = is_floating(dtype) && !is_legal(at.node);
  switch (op) {
    case Op::Random: require_opset(18); return checked_random(at);
    case Op::Trunc:
    case Op::Rsqrt:
    case Op::Expm1:
    case Op::Log1p:
    case Op::Atan2:
    case Op::NotEqual:
    case Op::CumProd:
    case Op::UpdateSlice:
    case Op::MaxPoolIndex:
    case Op::MaxPoolGrad:
    case Op::AvgPoolGrad: return decompose(at);
    case Op::Rem:
    case Op::Pow: return decompose_if(!is_floating(dtype), at);  // ONNX Runtime takes these through float64
    case Op::Not: return decompose_if(dtype != DType::Bool, at);
    case Op::And:
    case Op::Or:
    case Op::Xor: require_opset(dtype == DType::Bool ? kMinOpset : 18); return std::nullopt;
    case Op::Put:
    case Op::Scatter: require_opset(at.node.attributes.flag("accumulate") ? 16 : kMinOpset); return std::nullopt;
    case Op::ScatterReduce:
      if (opset < 18) return decompose(at);
      [[fallthrough]];
    case Op::Max:
    case Op::Min:
    case Op::ArgMax:
    case Op::ArgMin: return meets_nan ? std::optional(keeping_nan(at)) : std::nullopt;
    case Op::ArgSort: return meets_nan ? std::optional(sort_keeping_nan(at)) : std::nullopt;
    case Op::MaxPool:
    case Op::AvgPool: return lower_pool(at);
    case Op::ConvWeightGrad: return weight_gradient_as_convolution(at);
    case Op::Softmax: return at.node.attributes.flag("safe") ? std::optional(unsafe_softmax(at)) : std::nullopt;
    default: return decompose_if(info(op).expand != nullptr && !has_composite(at, opset), at);
  }
}

}  // namespace

RewriteRule lowering_rule(int opset) {
  return [opset](const Rewriting& at) { return lower_node(at, opset); };
}

}  // namespace kiln::onnx
