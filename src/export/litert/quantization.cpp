#include "export/litert/quantization.h"

#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "export/common/decompositions.h"
#include "ir/quantized.h"
#include "passes/rounding.h"

namespace kiln::litert {
namespace {

using namespace exporting;

// XNNPACK's blocks are multiples of this.
constexpr int64_t kBlockStep = 32;

// Weights as `(numbers * scales + offsets) * factor`. XNNPACK refuses a negative scale, and ignores a zero point.
struct Blocks {
  Tensor numbers;
  /// In float16 where that is exact.
  Tensor scales;
  Tensor half_scales;
  /// Undefined if all are zero.
  Tensor offsets;
  /// A power of two that keeps the scales within float16's range.
  float factor = 1;
};

std::optional<Blocks> blocks_of(const NarrowWeights& weights) {
  if (weights.format != Format::Int4 || weights.group_size % kBlockStep != 0) return std::nullopt;
  const Tensor given = weights.signed_numbers();
  const auto* numbers = given.data<int8_t>();
  const float largest = std::fabs(std::ranges::max(weights.scales, {}, [](float scale) { return std::fabs(scale); }));
  Blocks blocks{Tensor::zeros(DType::UInt8, {weights.outputs(), weights.depth() / 2})};
  if (std::isnormal(largest) && (largest < 0x1p-10F || largest > 0x1p10F))
    blocks.factor = std::exp2(std::logb(largest));
  std::vector<float> scales;
  std::vector<float> offsets;
  auto* packed = blocks.numbers.data<uint8_t>();
  for (size_t group = 0; group < weights.scales.size(); ++group) {
    const float scale = weights.scales[group] / blocks.factor;
    const float zero = weights.zero_points.empty() ? 0 : weights.zero_points[group];
    const bool vanishes = std::fabs(scale) < 0x1p-24F;
    scales.push_back(vanishes ? 1 : std::fabs(scale));
    // -n may not fit in 4 bits, but it is ~n + 1.
    offsets.push_back(scale < 0 ? -scale * (zero + 1) : -scale * zero);
    for (size_t i = group * weights.group_size; !vanishes && i < (group + 1) * weights.group_size; ++i)
      packed[i / 2] |= ((scale < 0 ? ~numbers[i] : numbers[i]) & 15) << (i % 2 * 4);
  }
  const Sizes shape{weights.outputs(), weights.groups()};
  blocks.scales = narrowed_if_exact(tensor_of(DType::Float32, shape, scales), DType::Float16);
  blocks.half_scales =
      blocks.scales.dtype() == DType::Float16 ? blocks.scales : tensor_of(DType::Float16, shape, scales);
  if (std::ranges::count(offsets, 0) < std::ssize(offsets))
    blocks.offsets = narrowed_if_exact(tensor_of(DType::Float32, shape, offsets), DType::Float16);
  return blocks;
}

Value weights_for_kernel(const Tensor& numbers, Format format, Value scales, bool is_hybrid) {
  return mark_legal(Op::Dequantize, std::vector{constant(scales.graph(), numbers), scales},
                    {{"format", std::string(to_text(format))}, {"hybrid", flag(is_hybrid)}});
}

Value product_with_blocks(const Rewriting& at, Value x, const Blocks& blocks) {
  Value result = layer_with(
      at, x, weights_for_kernel(blocks.numbers, Format::Int4, float_constant(at.graph, blocks.half_scales), true));
  if (blocks.offsets.defined()) {
    const int64_t groups = blocks.offsets.shape()[1];
    const Dim rows = product(std::span(x.shape()).first(x.rank() - 1));
    const Value sums = reshape(sum(reshape(x, {rows, groups, floor_divide(x.size(-1), groups)}), {2}), {rows, groups});
    result = result + reshape(matmul(sums, transpose(float_constant(at.graph, blocks.offsets))), result.shape());
  }
  return result * blocks.factor;
}

Value rows_of_blocks(const Blocks& blocks, Value indices) {
  Graph& graph = indices.graph();
  const Value rows = take(widening(constant(graph, blocks.numbers), Format::Int4), indices, 0);
  const auto beside_groups = [&](const Tensor& values) {
    return unsqueeze(take(float_constant(graph, values), indices, 0), 2);
  };
  const int64_t groups = blocks.scales.shape()[1];
  Value values =
      reshape(rows, {rows.size(0), groups, floor_divide(rows.size(1), groups)}) * beside_groups(blocks.scales);
  if (blocks.offsets.defined()) values = values + beside_groups(blocks.offsets);
  return reshape(values, rows.shape()) * blocks.factor;
}

// The kernels take only positive scales.
Value bytes_by_channel(Graph& graph, const NarrowWeights& weights, bool may_round) {
  Tensor numbers = weights.signed_numbers();
  std::vector<float> scales = weights.scales;
  const float usual = std::max(std::ranges::max(scales), 1e-20F);
  for (int64_t output = 0; output < weights.outputs(); ++output) {
    if (std::isnormal(scales[output])) continue;
    scales[output] = usual;
    const auto row = [&] { return std::span(numbers.data<int8_t>() + output * weights.depth(), weights.depth()); };
    if (std::ranges::count(row(), 0) == weights.depth()) continue;
    if (numbers.bytes() == weights.stored.bytes()) numbers = numbers.clone();
    std::ranges::fill(row(), 0);
  }
  Sizes shape(numbers.rank(), 1);
  shape[0] = weights.outputs();
  // LiteRT's own hybrid kernel for x86 gets a weight of -128 wrong.
  const bool is_hybrid =
      may_round && std::ranges::count(std::span(numbers.data<int8_t>(), numbers.size()), INT8_MIN) == 0;
  return weights_for_kernel(numbers, Format::Int8, constant(graph, tensor_of(DType::Float32, shape, scales)),
                            is_hybrid);
}

bool may_round(Value layer) { return info(products_in(layer.attributes())).is_integer(); }

// A convolution over one axis runs on an image of height one. Its bias, clamp and rounding must stay next to it.
Value squeezed(Value image) {
  return image.graph().add(Op::Reshape, {image}, {{"shape", squeeze(image, {2}).shape()}, {"squeezes", flag(true)}});
}
bool is_squeezed(Value x) { return x.attributes().flag("squeezes"); }

// A layer can apply ReLU and ReLU6. Any other clamp goes after the rounding, or away if that clamps as tightly.
Value rounded_result(Value x, const Rounding& rounding) {
  if (is_squeezed(x)) return squeezed(rounded_result(x.operand(0), rounding));
  if (x.op() != Op::Clamp) return rounded_pair(x, rounding);
  const double least = x.attributes().real("min");
  const double most = x.attributes().real("max");
  if (least == 0 && (most == 6 || most == HUGE_VAL)) return rounded_pair(x, rounding);
  const Value inner = rounded_result(x.operand(0), rounding);
  const auto number = [&](double bound) {
    return std::round(bound / rounding.scale) + static_cast<double>(rounding.signed_zero_point());
  };
  if (number(least) <= INT8_MIN && number(most) >= INT8_MAX) return inner;
  return rounded_pair(clamp(inner, least, most), rounding);
}

class Arranger {
 public:
  // An embedding comes before the layer that shares its weights, and must share their new form too.
  void survey(Graph& graph) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Value x(graph, id);
      const std::optional<QuantizedLayer> layer =
          x.op() == Op::MatMul && may_round(x) ? quantized_layer_of(x) : std::nullopt;
      if (!layer || blocks_.contains(key_of(layer->weights))) continue;
      if (std::optional<Blocks> blocks = blocks_of(layer->weights))
        blocks_[key_of(layer->weights)] = {layer->weights.stored, std::move(*blocks)};
    }
  }

  std::optional<Value> arrange(const Rewriting& at) const {
    switch (at.node.op) {
      case Op::MatMul:
      case Op::Conv: return arrange_layer(at);
      case Op::Take: {
        const bool takes_rows = at.node.attributes.integer("axis") == 0;
        const std::optional<NarrowWeights> weights = takes_rows ? narrow_weights_of(at.operands[0]) : std::nullopt;
        const Blocks* blocks = weights ? blocks_for(*weights) : nullptr;
        return blocks != nullptr ? std::optional(rows_of_blocks(*blocks, at.operands[1])) : std::nullopt;
      }
      case Op::Add:
      case Op::Clamp: return under_squeeze(at);
      case Op::Dequantize: {
        const Value bytes = at.operands[0];
        const std::optional<Rounding> rounding = bytes.op() == Op::Quantize ? rounding_of(bytes) : std::nullopt;
        if (!rounding || rounding != rounding_of(at.copy())) return std::nullopt;
        return rounded_result(bytes.operand(0), *rounding);
      }
      default: return std::nullopt;
    }
  }

 private:
  using Key = std::tuple<const std::byte*, bool, std::vector<float>, std::vector<float>>;

  static Key key_of(const NarrowWeights& weights) {
    return {weights.stored.bytes(), weights.is_transposed, weights.scales, weights.zero_points};
  }

  const Blocks* blocks_for(const NarrowWeights& weights) const {
    const auto found = blocks_.find(key_of(weights));
    return found == blocks_.end() ? nullptr : &found->second.second;
  }

  static std::optional<Value> under_squeeze(const Rewriting& at) {
    if (!is_squeezed(at.operands[0]) || at.node.type != at.operands[0].type()) return std::nullopt;
    if (at.node.op == Op::Clamp)
      return squeezed(at.graph.add(Op::Clamp, {at.operands[0].operand(0)}, at.node.attributes));
    if (!is_constant_view(at.operands[1])) return std::nullopt;
    return squeezed(at.operands[0].operand(0) + unsqueeze(with_rank(at.operands[1], 3), 2));
  }

  std::optional<Value> arrange_layer(const Rewriting& at) const {
    const Value original = at.copy();
    std::optional<QuantizedLayer> layer = quantized_layer_of(original);
    if (!layer) return std::nullopt;
    NarrowWeights& weights = layer->weights;
    require<UnsupportedError>(weights.format != Format::BFloat16 || products_in(at.node.attributes) != Format::BFloat16,
                              "it has no layers with bfloat16 weights; its 16-bit precision is fp16");
    const Value x = at.operands[0];
    const bool is_static = layer->input == QuantizedLayer::Input::Static;
    if (const Blocks* blocks = may_round(original) && !is_static ? blocks_for(weights) : nullptr)
      return product_with_blocks(at, x, *blocks);
    const bool has_bytes = info(weights.format).bits == 8 || (is_static && weights.is_integer());
    if (!is_by_channel(weights) || !(has_bytes || weights.format == Format::Float16)) return std::nullopt;
    if (at.node.op == Op::Conv && x.rank() == 3) return squeezed(image_layer(at));
    if (!has_bytes || std::ranges::min(weights.scales) < 0) return with_scales_after(at, x, weights);
    const bool is_depthwise =
        at.node.op == Op::Conv && at.node.attributes.integer("groups") > 1 && weights.shape[1] == 1;
    return layer_with(at, x, bytes_by_channel(at.graph, weights, may_round(original) && !is_depthwise));
  }

  Value image_layer(const Rewriting& at) const {
    const Value image = as_image_layer(at).operand(0);
    const std::vector operands{image.operand(0), as_image_weights(at.operands[1])};
    const Rewriting wider{at.graph, at.id, image.node(), operands};
    return arrange_layer(wider).value_or(wider.copy());
  }

  /// Each entry keeps its original alive, so that the address stays its own.
  std::map<Key, std::pair<Tensor, Blocks>> blocks_;
};

}  // namespace

void arrange_quantization(std::vector<Method>& methods, Refusals& refusals) {
  Arranger arranger;
  for (Method& method : methods) arranger.survey(method.graph);
  for (Method& method : methods) {
    method.graph = exporting::arrange_quantization(
        method.graph, [&](const Rewriting& at) { return arranger.arrange(at); }, refusals);
  }
}

}  // namespace kiln::litert
