#include "export/common/decompositions.h"
#include "ir/windows.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace kiln::exporting {
namespace {

// The first place that holds the extreme. For floats, the target's max and min must keep NaN.
Value place_of_extreme(const Rewriting& at) {
  const Value x = at.operands[0];
  const auto axis = static_cast<int>(at.node.attributes.integer("axis"));
  Value wins = equal(x, reduce(at.node.op == Op::ArgMax ? Op::Max : Op::Min, x, {axis}));
  if (is_floating(x.dtype())) wins = wins | is_nan(x);
  return reduce(Op::Min, where(wins, spread(iota(at.graph, x.size(axis)), axis, x.rank()), x.size(axis)), {axis});
}

}  // namespace

Value decompose(const Rewriting& at) {
  const Op op = at.node.op;
  if (info(op).expand != nullptr) return info(op).expand(at.operands, at.node.attributes);
  if (has_trait(op, Trait::Pooling)) return decompose_pooling(at);
  switch (op) {
    case Op::Random: return decompose_random(at);
    case Op::ArgMax:
    case Op::ArgMin: return place_of_extreme(at);
    case Op::CumSum:
    case Op::CumProd: return decompose_scan(at);
    case Op::UpdateSlice: return decompose_update_slice(at);
    case Op::Flip: {
      const int64_t axis = at.node.attributes.integer("axis");
      const Dim size = at.operands[0].size(axis);
      return take(at.operands[0], (size - 1) - iota(at.graph, size), axis);
    }
    case Op::Gather:
    case Op::Scatter: return flat_indexing(at);
    case Op::Conv:
    case Op::ConvWeightGrad: return convolution_as_product(at);
    case Op::ConvTranspose: return transposed_as_convolution(at);
    default: break;
  }
  const std::optional<Value> result = decompose_function(at);
  require<UnsupportedError>(result.has_value(), "it has no such operator for {}", working_dtype(at));
  return *result;
}

bool is_seldom_built_in(Op op) {
  constexpr Op kOperators[] = {Op::Random,  Op::Trunc,          Op::Expm1,        Op::Log1p,       Op::Tan,
                               Op::Asin,    Op::Acos,           Op::Atan,         Op::Sinh,        Op::Cosh,
                               Op::Asinh,   Op::Acosh,          Op::Atanh,        Op::CumProd,     Op::Gather,
                               Op::Scatter, Op::ConvWeightGrad, Op::MaxPoolIndex, Op::MaxPoolGrad, Op::AvgPoolGrad};
  return std::ranges::count(kOperators, op) > 0;
}

Value neutral_element(Graph& graph, Op op, DType dtype) {
  if (op == Op::Sum || op == Op::Prod) return scalar(graph, dtype, op == Op::Sum ? 0.0 : 1.0);
  if (is_floating(dtype)) return scalar(graph, dtype, op == Op::Max ? -HUGE_VAL : HUGE_VAL);
  if (dtype <= DType::UInt8) return scalar(graph, dtype, Dim(op == Op::Max ? 0 : UINT8_MAX));
  const int64_t most = INT64_MAX >> (64 - 8 * size_of(dtype));
  return scalar(graph, dtype, Dim(op == Op::Max ? -most - 1 : most));
}

Attributes with_window(Attributes attributes, const Window& window) {
  const Attributes given = attributes_of(window);
  for (const auto& [name, value] : given.entries()) attributes = attributes.with(name, value);
  return attributes;
}

bool resizes_by_ratio(const Rewriting& at) {
  const Value x = at.operands[0];
  const Attributes& attributes = at.node.attributes;
  if (attributes.text("mode").ends_with("-antialias")) return false;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Dim& size = attributes.dims("size")[axis - 2];
    const std::optional<Dim> ratio = divide_exactly(size, x.size(axis));
    const bool is_whole = ratio && ratio->is_constant();
    // Which sample is nearest hangs on rounding, unless the spacing is exact.
    if (attributes.text("mode").starts_with("nearest") &&
        !(is_whole && std::has_single_bit(static_cast<uint64_t>(ratio->constant())))) {
      return false;
    }
    const double scale = attributes.reals("scales")[axis - 2];
    if (scale == 0 || attributes.flag("align_corners")) continue;
    const bool is_fixed = size.is_constant() && x.size(axis).is_constant();
    if (is_whole ? scale != static_cast<double>(ratio->constant())
                 : !is_fixed || scale * x.size(axis).evaluate_real({}) != size.evaluate_real({})) {
      return false;
    }
  }
  return true;
}

}  // namespace kiln::exporting
