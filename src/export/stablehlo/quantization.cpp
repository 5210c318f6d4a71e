#include "export/stablehlo/quantization.h"

#include <numeric>

#include "ir/quantized.h"
#include "ir/windows.h"

namespace kiln::stablehlo {
namespace {

using namespace exporting;

// The padding holds the zero point, whose share of every sum is then the same.
Value static_layer(const Rewriting& at, const QuantizedLayer& layer) {
  const NarrowWeights& weights = layer.weights;
  const auto zero = static_cast<double>(layer.rounding.zero_point);
  Value bytes = layer.bytes;
  Node node = at.node;
  if (node.op == Op::Conv) {
    Window window = window_of(node.attributes, bytes.rank() - 2);
    const auto taken = [](Sizes& amounts) {
      Shape shape = to_shape(std::exchange(amounts, Sizes(amounts.size())));
      shape.insert(shape.begin(), 2, 0);
      return shape;
    };
    bytes = pad(bytes, taken(window.pad_before), taken(window.pad_after), zero);
    node.attributes = attributes_of(window).with("groups", node.attributes.integer("groups"));
  }
  const Tensor numbers = weights.signed_numbers();
  std::vector<float> shares;
  std::vector<float> scales;
  for (int64_t output = 0; output < weights.outputs(); ++output) {
    const int8_t* row = numbers.data<int8_t>() + output * weights.depth();
    shares.push_back(static_cast<float>(zero * std::accumulate(row, row + weights.depth(), 0.0)));
    scales.push_back(layer.rounding.scale * weights.scales[output]);
  }
  const Value sums = layer_with({at.graph, at.id, node, at.operands}, widening(bytes, Format::Int8),
                                widening(constant(at.graph, numbers), Format::Int8));
  return (sums - for_each_output(at, shares)) * for_each_output(at, scales);
}

}  // namespace

std::optional<Value> arrange_layer(const Rewriting& at) {
  if (at.node.op != Op::MatMul && at.node.op != Op::Conv) return std::nullopt;
  const std::optional<QuantizedLayer> layer = quantized_layer_of(at.copy());
  if (!layer || !is_by_channel(layer->weights) || layer->weights.format == Format::Int16) return std::nullopt;
  const bool has_bytes = layer->input == QuantizedLayer::Input::Static && layer->rounding.format == Format::Int8;
  if (has_bytes && layer->weights.depth() <= kMaxIntegerDepth) return static_layer(at, *layer);
  return with_scales_after(at, at.operands[0], layer->weights);
}

std::optional<Value> before_widening(Value x) {
  std::vector<Value> moves;
  for (; x.op() == Op::Reshape || x.op() == Op::Permute || x.op() == Op::Slice || x.op() == Op::Take; x = x.operand(0))
    moves.push_back(x);
  if (!is_widening(x) || x.operand(0).shape() != x.shape()) return std::nullopt;
  x = x.operand(0);
  for (auto move = moves.rbegin(); move != moves.rend(); ++move) {
    std::vector operands{x};
    if (move->op() == Op::Take) operands.push_back(move->operand(1));
    x = x.graph().add(move->op(), operands, move->attributes());
  }
  return x;
}

}  // namespace kiln::stablehlo
