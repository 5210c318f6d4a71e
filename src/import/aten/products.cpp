#include <cmath>

#include "import/rules.h"
#include "ir/expansions.h"

namespace kiln::aten {

Value multiply_matrices(Value a, Value b) {
  Value result = matmul(a.rank() == 1 ? unsqueeze(a, 0) : a, b.rank() == 1 ? unsqueeze(b, 1) : b);
  if (a.rank() == 1) result = squeeze(result, {-2});
  return b.rank() == 1 ? squeeze(result, {-1}) : result;
}

namespace {

Value first_given(const AtenCall& call, std::initializer_list<std::string_view> names) {
  for (std::string_view name : names) {
    if (call.has(name)) return call.tensor(name);
  }
  fail<UnsupportedError>("it lacks an operand");
}

Results linear(const AtenCall& call) {
  const Value weight = call.tensor("weight");
  const Value result = multiply_matrices(call.self(), weight.rank() == 1 ? weight : transpose(weight));
  return call.has("bias") ? result + call.tensor("bias") : result;
}

Results add_product(const AtenCall& call) {
  Value result =
      multiply_matrices(first_given(call, {"mat1", "batch1", "mat"}), first_given(call, {"mat2", "batch2", "vec"}));
  if (call.has("alpha")) result = result * call.operand("alpha", result.dtype());
  const Value addend = call.self();
  if (call.literal("beta") == 0) return result;  // even a NaN in the addend is ignored
  return result + (call.has("beta") ? addend * call.operand("beta", result.dtype()) : addend);
}

// Grouped-query attention shares each key and value head among neighbouring query heads.
Value with_heads_of(Value x, Value query, bool grouped) {
  if (grouped && x.size(-3) != query.size(-3)) {
    Shape repeated = x.shape();
    repeated.insert(repeated.end() - 2, floor_divide(query.size(-3), x.size(-3)));
    Shape joined = x.shape();
    joined[x.axis(-3)] = query.size(-3);
    x = reshape(broadcast(unsqueeze(x, -3), repeated), joined);
  }
  return x;
}

Results attention(const AtenCall& call) {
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
    const Value zero = scalar(call.graph(), query.dtype(), 0.0);
    operands.push_back(mask->dtype() == DType::Bool ? where(*mask, zero, -HUGE_VAL) : cast(*mask, query.dtype()));
  }
  const bool is_fixed = call.has("scale") ? call.literal("scale").has_value() : query.size(-1).is_constant();
  double scale = 1;
  if (is_fixed) {
    scale = call.has("scale") ? call.real("scale") : 1 / std::sqrt(static_cast<double>(query.size(-1).constant()));
  } else {
    operands[0] = operands[0] * (call.has("scale") ? call.operand("scale", query.dtype())
                                                   : rsqrt(scalar(call.graph(), query.dtype(), query.size(-1))));
  }
  const Attributes attributes{{"scale", scale}, {"causal", flag(call.flag_or("is_causal", false))}};
  const double probability = call.real_or("dropout_p", 0);
  if (probability == 0) return call.graph().add(Op::Attention, operands, attributes);
  const Value weights = cast(attention_weights(operands, attributes), query.dtype());
  return matmul(dropout(call, weights, probability, weights.shape()), operands[2]);
}

constexpr ImportRule kRules[] = {
    {"linear", linear},
    {"matmul mm bmm mv dot",
     [](const AtenCall& call) -> Results {
       return multiply_matrices(call.self(), first_given(call, {"other", "mat2", "vec", "tensor"}));
     }},
    {"addmm baddbmm addmv", add_product},
    {"outer",
     [](const AtenCall& call) -> Results {
       return unsqueeze(cast(call.self(), call.dtype()), 1) * call.operand("vec2", call.dtype());
     }},
    {"einsum", [](const AtenCall& call) -> Results { return einsum(call, call.tensors("tensors")); }},
    {"scaled_dot_product_attention", attention},
    {"_scaled_dot_product_flash_attention_for_cpu",
     [](const AtenCall& call) -> Results { return {attention(call).values[0], Value()}; }},
};

}  // namespace

Rules product_rules() { return kRules; }

}  // namespace kiln::aten
