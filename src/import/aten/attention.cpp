#include <algorithm>
#include <cmath>
#include "import/rules.h"
#include "ir/expansions.h"

namespace kiln::aten {
namespace {

// Grouped-query attention shares each key and value head among neighbouring query heads.
Value with_heads_of(Value x, Value query, bool grouped) {
  if (grouped && x.size(-3) != query.size(-3)) {
    const Shape repeated = x.shape().with_before_last(2, floor_divide(query.size(-3), x.size(-3)));
    Shape joined = x.shape();
    joined[x.axis(-3)] = query.size(-3);
    x = reshape(broadcast(unsqueeze(x, -3), repeated), joined);
  }
  return x;
}

struct AttentionCall {
  std::vector<Value> operands;
  Attributes attributes;
};

AttentionCall read_attention(const AtenCall& call) {
  const Value query = call.tensor("query");
  const bool grouped = call.flag_or("enable_gqa", call.result_count() > 1);
  std::vector<Value> operands{query, with_heads_of(call.tensor("key"), query, grouped),
                              with_heads_of(call.tensor("value"), query, grouped)};
  for (Value& operand : operands) {
    Shape shape = call.result_type().shape;
    shape.resize(std::max<size_t>(shape.size(), 2) - 2);
    shape.insert(shape.end(), {operand.size(-2), operand.size(-1)});
    operand = broadcast(operand, shape);
  }
  if (const std::optional<Value> mask = call.optional_tensor("attn_mask")) {
    // A float32 mask may hold what half precision cannot.
    const DType dtype = mask->dtype() == DType::Float32 ? widened(query.dtype()) : query.dtype();
    for (Value& operand : operands) operand = cast(operand, dtype);
    const Value zero = scalar(call.graph(), dtype, 0.0);
    operands.push_back(mask->dtype() == DType::Bool ? where(*mask, zero, -HUGE_VAL) : cast(*mask, dtype));
  }
  const bool is_fixed = call.has("scale") ? call.literal("scale").has_value() : query.size(-1).is_constant();
  double scale = 1;
  if (is_fixed) {
    scale = call.has("scale") ? call.real("scale") : 1 / std::sqrt(static_cast<double>(query.size(-1).constant()));
  } else {
    operands[0] = operands[0] * (call.has("scale") ? call.operand("scale", operands[0].dtype())
                                                   : rsqrt(scalar(call.graph(), operands[0].dtype(), query.size(-1))));
  }
  return {operands, {{"scale", scale}, {"causal", flag(call.flag_or("is_causal", false))}}};
}

Results attention(const AtenCall& call) {
  const auto [operands, attributes] = read_attention(call);
  const double probability = call.real_or("dropout_p", 0);
  if (probability == 0) return cast(call.graph().add(Op::Attention, operands, attributes), call.dtype());
  const Value weights = cast(attention_weights(operands, attributes), operands[0].dtype());
  return cast(matmul(dropout(call, weights, probability, weights.shape()), operands[2]), call.dtype());
}

// Also gives the logarithm of each row's softmax divisor, which is zero where the whole row is masked.
Results flash_attention(const AtenCall& call) {
  const auto [operands, attributes] = read_attention(call);
  const Value result = call.real_or("dropout_p", 0) == 0 ? call.graph().add(Op::Attention, operands, attributes)
                                                         : attention(call).values[0];
  const Value logarithm = detach(call.graph().add(Op::AttentionLogSum, operands, attributes));
  return {cast(result, call.dtype()), as_recorded(call, logarithm, 1)};
}

Results flash_attention_backward(const AtenCall& call) {
  call.ignore({"out", "logsumexp"});
  require<UnsupportedError>(call.real_or("dropout_p", 0) == 0, "it has dropout");
  require<UnsupportedError>(
      call.has("scale") ? call.literal("scale").has_value() : call.tensor("query").size(-1).is_constant(),
      "its scale is dynamic");
  auto [operands, attributes] = read_attention(call);
  operands.push_back(call.operand("grad_out", operands[0].dtype()));
  std::vector<Value> gradients;
  for (int64_t of = 0; of < 3; ++of)
    gradients.push_back(cast(call.graph().add(Op::AttentionGrad, operands, attributes.with("of", of)), call.dtype()));
  for (size_t of = 1; of < 3; ++of) {
    Shape shape = call.result_type(of).shape;
    if (shape == gradients[of].shape()) continue;
    shape = shape.with_before_last(2, floor_divide(gradients[of].size(-3), call.tensor("key").size(-3)));
    gradients[of] = squeeze(sum(reshape(gradients[of], shape), {-3}), {-3});  // over the queries that share a head
  }
  return gradients;
}

constexpr ImportRule kAttentionRules[] = {
    {"scaled_dot_product_attention", attention},
    {"_scaled_dot_product_flash_attention_for_cpu", flash_attention},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", flash_attention_backward},
};

}  // namespace

Rules attention_rules() { return kAttentionRules; }

}  // namespace kiln::aten
