#include <unordered_set>

#include "core/elements.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace kiln {
namespace {

// A convolution or matrix product, and perhaps a constant bias after it.
struct ScalableLayer {
  Value product;
  std::optional<Value> bias;
};

class ScaleFolder {
 public:
  explicit ScaleFolder(const Graph& graph) : uses_(graph.use_counts()) {}

  Value operator()(const Rewriting& at) {
    const std::optional<Value> folded = fold(at);
    const Value result = folded ? *folded : at.copy();
    if (uses_[at.id] > 1) shared_.insert(result.id());
    return result;
  }

 private:
  static int channel_axis(Value product) { return product.op() == Op::Conv ? 1 : product.rank() - 1; }

  static bool is_per_channel(Value factor, Value product) {
    if (factor.op() != Op::Constant || factor.rank() > product.rank()) return false;
    if (!all_finite(factor.attributes().tensor("value"))) return false;
    for (int axis = 0; axis < factor.rank(); ++axis) {
      const int aligned = axis + product.rank() - factor.rank();
      const bool spans_channels = aligned == channel_axis(product) && factor.size(axis) == product.size(aligned);
      if (factor.size(axis) != 1 && !spans_channels) return false;
    }
    return true;
  }

  // Only what nobody else reads may change.
  std::optional<ScalableLayer> layer_ending_in(Value x) const {
    std::optional<Value> bias;
    if (x.op() == Op::Add && !shared_.contains(x.id())) {
      bias = x.operand(1);
      x = x.operand(0);
    }
    if ((x.op() != Op::Conv && x.op() != Op::MatMul) || shared_.contains(x.id())) return std::nullopt;
    if (x.dtype() < DType::Float32 || (bias && !is_fixed(*bias))) return std::nullopt;
    return ScalableLayer{x, bias};
  }

  // A matrix that is read elsewhere too, as by a backward pass, would then be held twice.
  bool takes_factors(Value product) const {
    const Value weights = beneath_views(product.operand(1));
    return is_fixed(weights) && (product.op() == Op::Conv || !shared_.contains(weights.id()));
  }

  // Weights of 16 bits keep their bits, and the factor becomes their scale.
  bool takes_scales(Value product) const {
    const Value weights = product.operand(1);
    const Value narrow = weights.op() == Op::Permute && weights.rank() == 2 ? weights.operand(0) : weights;
    return narrow.op() == Op::Dequantize && narrow.node().operands.size() == 1 && is_half(narrow.operand(0).dtype()) &&
           narrow.operand(0).op() == Op::Constant && (product.op() == Op::Conv || narrow.rank() == 2);
  }

  Value scaled(Value product, Value factor) {
    const Value weights = product.operand(1);
    const int axis = product.op() == Op::Conv ? 0 : weights.rank() - 1;
    if (is_fixed(weights)) return fixed(weights * spread(factor, axis, weights.rank()));
    const bool is_transposed = weights.op() == Op::Permute;
    const Value narrow = is_transposed ? weights.operand(0) : weights;
    const Value result = dequantize(narrow.operand(0), format_in(narrow.attributes()),
                                    spread(factor, is_transposed ? 0 : axis, weights.rank()));
    return is_transposed ? transpose(result) : result;
  }

  bool is_fixed(Value x) const {
    x = beneath_views(x);
    return x.op() == Op::Constant || foldable_.contains(x.id());
  }

  // Notes arithmetic on constants, which the next pass works out.
  Value fixed(Value x) {
    foldable_.insert(x.id());
    return x;
  }

  std::optional<Value> fold(const Rewriting& at) {
    if (at.node.op != Op::Mul && at.node.op != Op::Add) return std::nullopt;
    const size_t factor_index = at.operands[0].op() == Op::Constant ? 0 : 1;
    const Value factor = at.operands[factor_index];
    const std::optional<ScalableLayer> layer = layer_ending_in(at.operands[1 - factor_index]);
    if (!layer || !is_per_channel(factor, layer->product)) return std::nullopt;
    const Value product = layer->product;
    if (at.node.op == Op::Mul && !takes_factors(product) && !takes_scales(product)) return std::nullopt;
    at.graph.origin = product.node().origin;
    if (at.node.op == Op::Add) return product + (layer->bias ? fixed(*layer->bias + factor) : factor);
    const Value result =
        at.graph.add(product.op(), {product.operand(0), scaled(product, factor)}, product.attributes());
    return layer->bias ? result + fixed(*layer->bias * factor) : result;
  }

  std::vector<int> uses_;
  std::unordered_set<NodeId> shared_;
  std::unordered_set<NodeId> foldable_;
};

}  // namespace

Graph fold_scales(const Graph& graph) { return rewrite(graph, ScaleFolder(graph)); }

}  // namespace kiln
