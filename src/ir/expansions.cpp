#include "ir/expansions.h"

#include <cmath>
#include <numbers>

#include "ir/builder.h"

namespace kiln {
namespace {

// Subtracting the maximum changes neither the result nor its gradient.
Value row_maximum(Value x, int64_t axis) { return x.size(axis) == 0 ? x : detach(reduce(Op::Max, x, {axis})); }

// A quotient of logarithms misses the whole number at an exact power. So the nearest power is divided out first.
Value logarithm(Value operand, double base) {
  const Value x = widened(operand);
  const double range = std::floor((x.dtype() == DType::Float64 ? 1022 : 126) / std::log2(base));
  const Value whole = unary(Op::Round, clamp(log(x) / std::log(base), -range, range));
  return cast(whole + log(x / binary(Op::Pow, base, whole)) / std::log(base), operand.dtype());
}

}  // namespace

Value attention_scores(std::span<const Value> operands, const Attributes& attributes) {
  Value scores = matmul(widened(operands[0]), transpose(widened(operands[1]))) * attributes.real("scale");
  if (operands.size() == 4) scores = scores + widened(operands[3]);
  if (attributes.flag("causal")) {
    Graph& graph = scores.graph();
    scores = where(iota(graph, scores.size(-1)) <= unsqueeze(iota(graph, scores.size(-2)), 1), scores, -kInfinity);
  }
  return scores;
}

Value attention_weights(std::span<const Value> operands, const Attributes& attributes) {
  return along(Op::Softmax, attention_scores(operands, attributes), -1, {{"safe", flag(!attributes.flag("unsafe"))}});
}

Value attention_score_gradient(std::span<const Value> operands, const Attributes& attributes) {
  const Value weights = attention_weights(operands.first(operands.size() - 1), attributes);
  const Value gradient = matmul(widened(operands.back()), transpose(widened(operands[2])));
  return weights * (gradient - sum(gradient * weights, {-1}));
}

namespace expansions {

Value log2(std::span<const Value> operands, const Attributes& /*attributes*/) { return logarithm(operands[0], 2); }

Value log10(std::span<const Value> operands, const Attributes& /*attributes*/) { return logarithm(operands[0], 10); }

// Only a reciprocal tells the two zeros apart. No arithmetic shows a NaN's sign.
Value sign_bit(std::span<const Value> operands, const Attributes& /*attributes*/) {
  return (operands[0] < 0) | (1 / operands[0] < 0);
}

Value clamp(std::span<const Value> operands, const Attributes& attributes) {
  Value x = operands[0];
  if (attributes.real("min") > -kInfinity) x = maximum(x, attributes.real("min"));
  return attributes.real("max") < kInfinity ? minimum(x, attributes.real("max")) : x;
}

Value silu(std::span<const Value> operands, const Attributes& /*attributes*/) {
  const Value x = widened(operands[0]);
  return cast(x * sigmoid(x), operands[0].dtype());
}

Value gelu(std::span<const Value> operands, const Attributes& /*attributes*/) {
  const Value x = widened(operands[0]);
  return cast(x * 0.5 * (1 + unary(Op::Erf, x * (1 / std::numbers::sqrt2))), operands[0].dtype());
}

Value gelu_tanh(std::span<const Value> operands, const Attributes& /*attributes*/) {
  const Value x = widened(operands[0]);
  const Value inner = (x + x * x * x * 0.044715) * (std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  return cast(x * 0.5 * (1 + tanh(inner)), operands[0].dtype());
}

Value hardswish(std::span<const Value> operands, const Attributes& /*attributes*/) {
  const Value x = widened(operands[0]);
  return cast(x * kiln::clamp(x + 3, 0, 6) / 6, operands[0].dtype());
}

Value softmax(std::span<const Value> operands, const Attributes& attributes) {
  const int64_t axis = attributes.integer("axis");
  const Value x = widened(operands[0]);
  const Value top = row_maximum(x, axis);
  const Value weights = exp(x - top);
  const Value result = weights / sum(weights, {axis});
  return cast(attributes.flag("safe") ? where(equal(top, -kInfinity), 0, result) : result, operands[0].dtype());
}

Value log_softmax(std::span<const Value> operands, const Attributes& attributes) {
  const int64_t axis = attributes.integer("axis");
  const Value x = widened(operands[0]);
  const Value shifted = x - row_maximum(x, axis);
  return cast(shifted - log(sum(exp(shifted), {axis})), operands[0].dtype());
}

Value layer_norm(std::span<const Value> operands, const Attributes& attributes) {
  const Value x = widened(operands[0]);
  const Value centred = x - mean(x, {-1});
  const Value normal = centred * rsqrt(mean(centred * centred, {-1}) + attributes.real("epsilon"));
  return cast(normal * widened(operands[1]) + widened(operands[2]), operands[0].dtype());
}

Value rms_norm(std::span<const Value> operands, const Attributes& attributes) {
  const Value x = widened(operands[0]);
  return cast(x * rsqrt(mean(x * x, {-1}) + attributes.real("epsilon")) * widened(operands[1]), operands[0].dtype());
}

Value normalize(std::span<const Value> operands, const Attributes& /*attributes*/) {
  const Value scale = operands[2] * operands[3];
  const Value shift = operands[4] - operands[1] * scale;
  return operands[0] * scale + shift;
}

Value attention(std::span<const Value> operands, const Attributes& attributes) {
  return cast(matmul(attention_weights(operands, attributes), widened(operands[2])), operands[0].dtype());
}

Value attention_log_sum(std::span<const Value> operands, const Attributes& attributes) {
  const Value scores = attention_scores(operands, attributes);
  if (scores.size(-1) == 0) return sum(scores, {-1});
  const Value top = row_maximum(scores, -1);
  return where(equal(top, -kInfinity), 0, log(sum(exp(scores - top), {-1})) + top);
}

Value silu_grad(std::span<const Value> operands, const Attributes& /*attributes*/) {
  const Value x = widened(operands[0]);
  const Value gate = sigmoid(x);
  return cast(gate * (1 + x * (1 - gate)), operands[0].dtype());
}

Value gelu_grad(std::span<const Value> operands, const Attributes& /*attributes*/) {
  const Value x = widened(operands[0]);
  const Value density = exp(x * x * -0.5) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  return cast(0.5 * (1 + unary(Op::Erf, x * (1 / std::numbers::sqrt2))) + x * density, operands[0].dtype());
}

Value layer_norm_grad(std::span<const Value> operands, const Attributes& attributes) {
  const Value x = widened(operands[0]);
  const Value centred = x - mean(x, {-1});
  const Value scale = rsqrt(mean(centred * centred, {-1}) + attributes.real("epsilon"));
  const Value normal = centred * scale;
  const Value gradient = widened(operands[2]) * widened(operands[1]);
  return cast((gradient - mean(gradient, {-1}) - normal * mean(gradient * normal, {-1})) * scale, operands[0].dtype());
}

Value attention_grad(std::span<const Value> operands, const Attributes& attributes) {
  const int64_t of = attributes.integer("of");
  if (of == 2) {
    const Value weights = attention_weights(operands.first(operands.size() - 1), attributes);
    return cast(matmul(transpose(weights), widened(operands.back())), operands[0].dtype());
  }
  const Value scores = attention_score_gradient(operands, attributes) * attributes.real("scale");
  return cast(matmul(of == 0 ? scores : transpose(scores), widened(operands[1 - of])), operands[0].dtype());
}

// Every value is held against every place, along an added axis. The old element stands in for the values that go
// elsewhere, and only a product must count it just once.
Value scatter_reduce(std::span<const Value> operands, const Attributes& attributes) {
  const int64_t axis = attributes.integer("axis");
  const std::string& reduction = attributes.text("reduction");
  const Value x = unsqueeze(operands[0], axis + 1);
  Shape after(operands[0].rank(), 0);
  for (int other = 0; other < operands[0].rank(); ++other)
    after[other] = other == axis ? 0 : operands[0].size(other) - operands[1].size(other);
  const auto lined_up = [&](Value part) { return unsqueeze(pad(part, Shape(after.size(), 0), after, -1), axis); };
  const Value meets =
      equal(lined_up(operands[1]), spread(iota(x.graph(), x.size(axis)), static_cast<int>(axis), x.rank()));
  const Value arrivals = where(meets, lined_up(operands[2]), reduction == "prod" ? Operand(1) : Operand(detach(x)));
  const Op op = reduction == "prod" ? Op::Prod : (reduction == "max" ? Op::Max : Op::Min);
  return squeeze(reduce(op, concat({x, arrivals}, axis + 1), {axis + 1}), {axis + 1});
}

}  // namespace expansions
}  // namespace kiln
