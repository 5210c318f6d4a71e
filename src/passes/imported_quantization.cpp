#include "passes/imported_quantization.h"

#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/layer_weights.h"
#include "passes/passes.h"
#include "passes/rounding.h"
#include "passes/views.h"
#include "reference/interpreter.h"

namespace kiln {
namespace {

// A matrix of int8 constants that a product reads through casts, perhaps transposed.
bool reads_cast_bytes(const Graph& graph, const Node& node) {
  if (node.op != Op::MatMul || node.type.dtype == DType::Float64) return false;
  const Node* source = &graph[node.operands[1]];
  for (; source->op == Op::Cast || source->op == Op::Permute; source = &graph[source->operands[0]]) {
    const DType dtype = source->type.dtype;
    if (dtype == DType::UInt8 || dtype == DType::Bool) return false;
  }
  return source->op == Op::Constant && source->type.dtype == DType::Int8 && source->type.rank() == 2 &&
         gains_from_narrow_weights(evaluate(source->type.shape, {}), 1);
}

std::optional<Value> cast_from(DType dtype, Value x) {
  return x.op() == Op::Cast && x.operand(0).dtype() == dtype ? std::optional(x.operand(0)) : std::nullopt;
}

// On a CPU with VNNI, torchao writes `x w` with unsigned bytes, as `(x + 128) w - sum(w) 128`.
Graph unshift_byte_products(const Graph& graph) {
  const auto is_by_128 = [](Op op, Value x) { return x.op() == op && uniform_value(x.operand(1)) == 128; };
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    if (at.node.op != Op::Sub || at.node.type.dtype != DType::Int32 || at.node.type.rank() != 2) return std::nullopt;
    const Value sums = at.operands[0];
    if (!reads_cast_bytes(at.graph, sums.node()) || !is_by_128(Op::Mul, at.operands[1])) return std::nullopt;
    const std::optional<Value> bytes = cast_from(DType::UInt8, sums.operand(0));
    const std::optional<Value> shifted = bytes ? cast_from(DType::Int32, *bytes) : std::nullopt;
    if (!shifted || !is_by_128(Op::Add, *shifted) || !cast_from(DType::Int8, shifted->operand(0))) return std::nullopt;
    const Value totals = at.operands[1].operand(0);
    if (totals.op() != Op::Sum || totals.attributes().integers("axes") != Sizes{0}) return std::nullopt;
    const std::optional<Value> summed = cast_from(DType::Int8, totals.operand(0));
    const std::optional<Value> weights = cast_from(DType::Int8, sums.operand(1));
    if (!summed || !weights || summed->id() != weights->id()) return std::nullopt;
    if (shifted->type() != shifted->operand(0).type() || sums.type() != at.node.type) return std::nullopt;
    return matmul(shifted->operand(0), sums.operand(1));
  });
}

// torchao writes its int8 layers with such casts, which folding would make into wide constants.
Graph dequantize_cast_bytes(const Graph& graph) {
  const auto weights = [](Value x) {
    bool is_transposed = false;
    for (; x.op() != Op::Constant; x = x.operand(0))
      is_transposed ^= x.op() == Op::Permute && x.attributes().integers("order")[0] == 1;
    return is_transposed ? transpose(dequantize(x, Format::Int8)) : dequantize(x, Format::Int8);
  };
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    const DType dtype = at.node.type.dtype;
    if (is_floating(dtype) && reads_cast_bytes(graph, at.node))
      return at.graph.add(Op::MatMul, {at.operands[0], cast(weights(at.operands[1]), dtype)}, at.node.attributes);
    if (at.node.op != Op::Cast || !is_floating(dtype) || dtype == DType::Float64) return std::nullopt;
    const Value sums = at.operands[0];
    if (sums.dtype() != DType::Int32 || !reads_cast_bytes(at.graph, sums.node())) return std::nullopt;
    const Value x = sums.operand(0);
    if (x.op() != Op::Cast || x.operand(0).dtype() != DType::Int8 || x.size(-1).constant() > kMaxIntegerDepth)
      return std::nullopt;
    return convert(matmul(dequantize(x.operand(0), Format::Int8), weights(sums.operand(1))), dtype);
  });
}

// An observer's switches are constants by now.
Graph choose_fixed_sides(const Graph& graph) {
  return rewrite(graph, [](const Rewriting& at) -> std::optional<Value> {
    const std::optional<double> mask = at.node.op == Op::Where ? uniform_value(at.operands[0]) : std::nullopt;
    return mask ? std::optional(broadcast(at.operands[*mask != 0 ? 1 : 2], at.node.type.shape)) : std::nullopt;
  });
}

// A scale or zero point as a bare constant where it is one, and as one number where all are the same.
Value settled(Value parameter) {
  const Tensor values = contents_of(parameter);
  if (!values.defined()) return parameter;
  if (!is_uniform(values)) return constant(parameter.graph(), values);
  return scalar(parameter.graph(), values.dtype(), elements_of<double>(values)[0]);
}

class Settler {
 public:
  explicit Settler(bool has_fixed_ranges) : has_fixed_ranges_(has_fixed_ranges) {}

  std::optional<Value> operator()(const Rewriting& at) {
    switch (at.node.op) {
      case Op::Quantize: return rounding(at);
      case Op::Dequantize: return is_integer_dequantize(at.node) ? widening(at) : std::nullopt;
      case Op::Mul: return with_input_scale(at);
      case Op::MatMul:
      case Op::Conv: return with_rounding_last(at);
      case Op::Maximum: return at.graph.add(at.node.op, at.operands, at.node.attributes.without("spans"));
      default: return std::nullopt;
    }
  }

 private:
  // Methods and layers that share weights go on sharing them.
  struct Signed {
    Tensor original;
    Format format;
    Tensor values;
    int shift;
  };

  static Value rounding(const Rewriting& at) {
    const std::array operands{at.operands[0], settled(at.operands[1]), settled(at.operands[2])};
    std::array<Tensor, 3> known;
    std::ranges::transform(operands, known.begin(), contents_of);
    if (!std::ranges::all_of(known, &Tensor::defined)) return at.graph.add(at.node.op, operands, at.node.attributes);
    return constant(at.graph, reference::evaluate(at.node.op, at.node.attributes, known));
  }

  const Signed& as_signed(const Tensor& values, Format format, bool may_pack) {
    const auto [entry, is_new] =
        signed_.try_emplace({values.bytes(), values.shape(), may_pack}, Signed{values, format, values, 0});
    Signed& result = entry->second;
    if (!is_new || info(format).bits != 8) return result;
    const bool is_unsigned = format == Format::UInt8;
    const std::span bytes(values.data<uint8_t>(), values.size());
    const bool packs = may_pack && std::ranges::all_of(bytes, [&](uint8_t byte) {
                         return ((byte + (is_unsigned ? 0 : 8)) & 0xf0) == 0;
                       });
    if (!packs && !is_unsigned) return result;
    result.format = packs ? Format::Int4 : Format::Int8;
    result.shift = is_unsigned ? -info(result.format).min : 0;
    Sizes shape = values.shape();
    shape.back() /= info(result.format).per_element();
    result.values = Tensor::empty(info(result.format).dtype, shape);
    std::vector<float> row(values.shape().back());
    for (int64_t first = 0; first < values.size(); first += std::ssize(row)) {
      read_elements(values.dtype(), values.bytes() + first, 1, std::ssize(row), row.data());
      for (float& each : row) each -= static_cast<float>(result.shift);
      encode(result.format, row.data(), std::ssize(row), result.values.bytes(), first);
    }
    return result;
  }

  std::optional<Value> widening(const Rewriting& at) {
    std::vector<Value> operands{at.operands[0]};
    for (const Value& parameter : at.operands.subspan(1)) operands.push_back(settled(parameter));
    std::vector<Tensor> known(operands.size());
    std::ranges::transform(operands, known.begin(), contents_of);
    if (!std::ranges::all_of(known, &Tensor::defined) || known[0].size() == 0)
      return at.graph.add(at.node.op, operands, at.node.attributes);
    if (known[0].rank() < 2) return constant(at.graph, reference::evaluate(at.node.op, at.node.attributes, known));

    const bool has_groups = known.size() > 1 && known[1].rank() == 2 && known[1].shape()[1] > 1;
    const bool is_by_row = known.size() < 2 || known[1].rank() == 0 || known[1].shape()[0] == known[0].shape()[0];
    // Kernels for an input with a fixed range take whole bytes, unless there are groups.
    const bool may_pack = known[0].rank() == 2 && known[0].shape()[1] % info(Format::Int4).group_size == 0 &&
                          is_by_row && (has_groups || !has_fixed_ranges_);
    const Signed& weights = as_signed(known[0], format_in(at.node.attributes), may_pack);
    const Value values = constant(at.graph, weights.values);
    if (known.size() == 1 && weights.shift == 0) return dequantize(values, weights.format);
    Tensor scales = known.size() > 1 ? known[1] : tensor_of<float>(DType::Float32, {}, {1});
    std::vector<float> zeros = known.size() > 2 ? elements_of<float>(known[2]) : std::vector<float>{0};
    for (float& each : zeros) each -= static_cast<float>(weights.shift);
    if (has_groups) scales = narrowed_if_exact(scales, DType::BFloat16);
    if (std::ranges::count(zeros, 0) == std::ssize(zeros))
      return dequantize(values, weights.format, constant(at.graph, scales));
    const Value zero_points =
        constant(at.graph, tensor_of(DType::Float32, known.size() > 2 ? known[2].shape() : Sizes(), zeros));
    const Shape shape = zero_points.rank() > 0 ? zero_points.shape() : to_shape(scales.shape());
    return dequantize(values, weights.format, constant(at.graph, scales),
                      constant(at.graph, contents_of(broadcast(zero_points, shape))));
  }

  // The sums of an integer product, times the scale that its input was rounded by.
  static std::optional<Value> with_input_scale(const Rewriting& at) {
    const Value product = at.operands[0];
    if (product.op() != Op::MatMul || !integer_weights_of(product) || product.type() != at.node.type)
      return std::nullopt;
    const Value x = product.operand(0);
    if (!is_integer_dequantize(x.node()) || x.node().operands.size() > 1) return std::nullopt;
    const Value numbers = x.operand(0).op() == Op::Reshape ? x.operand(0).operand(0) : x.operand(0);
    if (numbers.op() != Op::Quantize || uniform_value(numbers.operand(2)) != 0 || numbers.size(-1) != x.size(-1))
      return std::nullopt;
    const auto source_of = [](Value y) {
      while (y.op() == Op::Reshape || (y.op() == Op::Broadcast && kiln::product(y.operand(0).shape()) == 1))
        y = y.operand(0);
      return y.id();
    };
    Value scale = numbers.operand(1);
    const Value factor = settled(at.operands[1]);
    const bool is_fixed = uniform_value(scale).has_value();
    if (is_fixed ? uniform_value(scale) != uniform_value(factor) : source_of(scale) != source_of(factor))
      return std::nullopt;
    if (scale.rank() > 0) {
      if (scale.size(-1) != 1 || factor.rank() != x.rank() || factor.size(-1) != 1) return std::nullopt;
      scale = factor;
    }
    const Value zero = numbers.operand(2);
    const Value again =
        at.graph.add(Op::Quantize, {reshape(numbers.operand(0), x.shape()), scale, zero}, numbers.attributes());
    at.graph.origin = product.node().origin;
    return at.graph.add(Op::MatMul, {dequantize(again, format_in(x.attributes()), scale, zero), product.operand(1)},
                        product.attributes());
  }

  // Kernels find a rounding only just before their layer, and rounding once more changes nothing.
  static std::optional<Value> with_rounding_last(const Rewriting& at) {
    const Value wide = beneath_views(at.operands[0]);
    if (!is_integer_dequantize(wide.node()) || wide.node().operands.size() < 3 ||
        (wide.id() == at.operands[0].id() && wide.operand(0).op() == Op::Quantize) || !integer_weights_of(at.copy())) {
      return std::nullopt;
    }
    const Format format = format_in(wide.attributes());
    const Value scale = wide.operand(1);
    const Value zero = wide.operand(2);
    const double zero_point = uniform_value(zero).value_or(0.5);
    if (info(format).bits != 8 || !(uniform_value(scale) > 0) || zero_point != std::floor(zero_point) ||
        scale.rank() + zero.rank() > 0) {
      return std::nullopt;
    }
    const Value x = dequantize(quantize(at.operands[0], format, scale, zero), format, scale, zero);
    return at.graph.add(at.node.op, {x, at.operands[1]}, at.node.attributes);
  }

  bool has_fixed_ranges_;
  std::map<std::tuple<const std::byte*, Sizes, bool>, Signed> signed_;
};

template <class Predicate>
bool has_node(const Module& module, const Predicate& matches) {
  return std::ranges::any_of(module.methods, [&](const Method& method) {
    return std::ranges::any_of(method.graph.nodes(), [&](const Node& node) { return matches(method.graph, node); });
  });
}

}  // namespace

bool is_integer_dequantize(const Node& node) {
  return node.op == Op::Dequantize && info(format_in(node.attributes)).is_integer();
}

std::optional<Value> integer_weights_of(Value layer) {
  if (layer.op() != Op::MatMul && layer.op() != Op::Conv) return std::nullopt;
  Value weights = layer.operand(1);
  if (layer.op() == Op::MatMul && weights.rank() != 2) return std::nullopt;
  if (layer.op() == Op::MatMul && weights.op() == Op::Permute) weights = weights.operand(0);
  return is_integer_dequantize(weights.node()) && weights.operand(0).op() == Op::Constant ? std::optional(weights)
                                                                                          : std::nullopt;
}

void settle_quantization(Module& module) {
  const auto is_quantized = [](const Graph& graph, const Node& node) {
    return node.op == Op::Quantize || is_integer_dequantize(node) || reads_cast_bytes(graph, node);
  };
  if (!has_node(module, is_quantized)) return;
  for (Method& method : module.methods) {
    for (const auto pass : {unshift_byte_products, dequantize_cast_bytes, widen_halves, fold_constants,
                            choose_fixed_sides, simplify, fold_constants})
      method.graph = remove_dead_nodes(pass(method.graph));
  }
  Settler settler(has_node(module, [](const Graph& graph, const Node& node) {
    return node.op == Op::Quantize && graph[node.operands[0]].op != Op::Constant &&
           graph[node.operands[1]].op == Op::Constant;
  }));
  for (Method& method : module.methods)
    method.graph = absorb_scales(remove_dead_nodes(rewrite(method.graph, std::ref(settler))));
}

std::optional<Format> integer_format_of(const Module& module) {
  for (const Format format : {Format::Int4, Format::Int8}) {
    const auto holds_weights = [&](const Graph& graph, const Node& node) {
      return node.op == Op::Dequantize && format_in(node.attributes) == format &&
             graph[node.operands[0]].op == Op::Constant;
    };
    if (has_node(module, holds_weights)) return format;
  }
  return std::nullopt;
}

Graph leave_dynamic_rounding_to_layers(const Graph& graph) {
  return remove_dead_nodes(rewrite(graph, [](const Rewriting& at) -> std::optional<Value> {
    if (at.node.op != Op::MatMul && at.node.op != Op::Conv) return std::nullopt;
    const Value wide = at.operands[0];
    if (wide.op() != Op::Dequantize || wide.node().operands.size() < 3) return std::nullopt;
    const Value numbers = wide.operand(0);
    const auto is_undone = [&](size_t index) { return numbers.operand(index).id() == wide.operand(index).id(); };
    if (!numbers.attributes().flag("dynamic") || !is_undone(1) || !is_undone(2) || !integer_weights_of(at.copy()))
      return std::nullopt;
    return at.graph.add(at.node.op, {numbers.operand(0), at.operands[1]},
                        with_products(at.node.attributes, Format::Int8));
  }));
}

}  // namespace kiln
