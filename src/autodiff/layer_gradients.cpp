// Each rule gives the data's gradient before the weights', so that an update may then take the weights' place.
#include "autodiff/backward.h"
#include "ir/expansions.h"
#include "ir/recurrence.h"

namespace kiln {
namespace {

Shape spatial_sizes(Value x) { return x.shape().without_first(2); }

Value as_rows(Value x) { return reshape(x, {product(std::span(x.shape()).first(x.rank() - 1)), x.size(-1)}); }

void matmul_rule(const Backward& back) {
  const Value g = back.incoming();
  const Value a = back.input(0);
  const Value b = back.input(1);
  back.contribute(0, matmul(g, transpose(b)));
  if (b.rank() > 2) return back.contribute(1, matmul(transpose(a), g));
  // One matrix serves every row, so one product sums over them all; made the way round that a linear layer stores it.
  back.contribute(1, b.op() == Op::Permute ? transpose(matmul(transpose(as_rows(g)), as_rows(a)))
                                           : matmul(transpose(as_rows(a)), as_rows(g)));
}

void conv_rule(const Backward& back) {
  const Value x = back.input(0);
  const Value weights = back.input(1);
  back.contribute(0, back.graph().add(Op::ConvTranspose, {back.incoming(), weights},
                                      back.attributes().with("size", spatial_sizes(x))));
  back.contribute(1, back.graph().add(Op::ConvWeightGrad, {x, back.incoming()},
                                      back.attributes().with("kernel", spatial_sizes(weights))));
}

void conv_transpose_rule(const Backward& back) {
  const Attributes window = back.attributes().without("size");
  back.contribute(0, back.graph().add(Op::Conv, {back.incoming(), back.input(1)}, window));
  back.contribute(1, back.graph().add(Op::ConvWeightGrad, {back.incoming(), back.input(0)},
                                      window.with("kernel", spatial_sizes(back.input(1)))));
}

void conv_weight_gradient_rule(const Backward& back) {
  const Attributes window = back.attributes().without("kernel");
  back.contribute(0, back.graph().add(Op::ConvTranspose, {back.input(1), back.incoming()},
                                      window.with("size", spatial_sizes(back.input(0)))));
  back.contribute(1, back.graph().add(Op::Conv, {back.input(0), back.incoming()}, window));
}

void max_pool_rule(const Backward& back) {
  back.contribute(0, back.graph().add(Op::MaxPoolGrad, {back.input(0), back.incoming()}, back.attributes()));
}

void avg_pool_rule(const Backward& back) {
  back.contribute(0, back.graph().add(Op::AvgPoolGrad, {back.incoming()},
                                      back.attributes().with("size", spatial_sizes(back.input(0)))));
}

void avg_pool_gradient_rule(const Backward& back) {
  back.contribute(0, back.graph().add(Op::AvgPool, {back.incoming()}, back.attributes().without("size")));
}

void softmax_rule(const Backward& back) {
  const Value g = widened(back.incoming());
  const Value y = widened(back.result());
  back.contribute(0, y * (g - sum(g * y, {back.axis()})));
}

// Whether a gradient is zero but for one element of each lane, as a cross-entropy's is.
bool has_one_element_along(Value g, int64_t axis) {
  Shape one_each = g.shape();
  one_each[axis] = 1;
  return g.op() == Op::Scatter && g.attributes().integer("axis") == axis && uniform_value(g.operand(0)) == 0 &&
         g.operand(2).shape() == one_each;
}

void log_softmax_rule(const Backward& back) {
  const Value g = widened(back.incoming());
  if (has_one_element_along(g, back.axis())) {
    return back.contribute(0,
                           scatter(exp(back.result()) * -g.operand(2), g.operand(1), g.operand(2), back.axis(), true));
  }
  back.contribute(0, g - exp(widened(back.result())) * sum(g, {back.axis()}));
}

void layer_norm_rule(const Backward& back) {
  const Value weight = back.input(1);
  back.contribute(0, back.graph().add(Op::LayerNormGrad, {back.input(0), weight, back.incoming()}, back.attributes()));
  const Value g = widened(back.incoming());
  const Type row{g.dtype(), weight.shape()};
  const Value normal =
      back.graph().add(Op::LayerNorm, {widened(back.input(0)), full(back.graph(), row, 1), full(back.graph(), row, 0)},
                       back.attributes());
  // Both sums before either is reshaped, so that they share a pass.
  const Sizes rows = axis_range(0, normal.rank() - 1);
  const Value weight_gradient = sum(g * normal, rows);
  const Value bias_gradient = sum(g, rows);
  back.contribute(1, weight_gradient);
  back.contribute(2, bias_gradient);
}

// Two passes over the data: one for both sums, and one that is two multiply-adds.
void normalize_rule(const Backward& back) {
  const Value g = back.incoming();
  const Value x = back.input(0);
  const Value mean = back.input(1);
  const Value inverse_deviation = back.input(2);
  Sizes axes;
  Dim count = 1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (mean.size(axis) != 1) continue;
    axes.push_back(axis);
    count = count * x.size(axis);
  }
  const Value total = sum(g, axes);
  const Value weight_gradient = sum(g * (x - mean), axes) * inverse_deviation;
  const Value scale = inverse_deviation * back.input(3);
  const Value slope = -scale * inverse_deviation * weight_gradient / count;
  const Value offset = -scale * total / count - slope * mean;
  back.contribute(0, g * scale + (x * slope + offset));
  back.contribute(3, weight_gradient);
  back.contribute(4, total);
}

// Only the way back through the states goes step by step. One product for all the steps finds the gates again, and
// another the weights' gradient.
void recurrence_rule(const Backward& back) {
  const Cell cell = cell_in(back.attributes());
  const Value from_inputs = back.input(0);
  const Value weights = back.input(2);
  const Dim steps = from_inputs.size(0);
  const Dim width = weights.size(1);
  const Value hidden = states_from(back.result(), 0, 0, steps);
  const Value from_hidden = gate_count(cell) > 1 ? matmul(hidden, transpose(weights)) + back.input(3) : from_inputs;
  const Value found = back.graph().add(
      Op::RecurrenceGrad, {from_inputs, from_hidden, back.result(), weights, back.incoming()}, back.attributes());
  const auto columns = [&](int64_t first, int64_t count) {
    return slice(slice(found, 0, 0, steps), 2, width * first, width * count);
  };
  const Value gates = columns(0, gate_count(cell));
  const Value first = reshape(slice(slice(found, 0, steps, 1), 2, 0, width * state_count(cell)),
                              {found.size(1), state_count(cell), width});
  back.contribute(0, cell == Cell::Gru ? concat({columns(0, 2), columns(3, 1)}, 2) : gates);
  back.contribute(1, transpose(first, 0, 1) + squeeze(slice(back.incoming(), 1, 0, 1), {1}));
  back.contribute(2, matmul(transpose(as_rows(gates)), as_rows(hidden)));
  back.contribute(3, sum(gates, {0, 1}));
}

void attention_rule(const Backward& back) {
  std::vector<Value> operands;
  for (size_t i = 0; i < back.input_count(); ++i) operands.push_back(back.input(i));
  operands.push_back(back.incoming());
  std::vector<Value> gradients;
  for (int64_t i = 0; i < 3; ++i)
    gradients.push_back(back.graph().add(Op::AttentionGrad, operands, back.attributes().with("of", i)));
  if (back.input_count() == 4) gradients.push_back(attention_score_gradient(operands, back.attributes()));
  for (size_t i = 0; i < gradients.size(); ++i) back.contribute(i, gradients[i]);
}

}  // namespace

GradientRule layer_gradient(Op op) {
  switch (op) {
    case Op::MatMul: return matmul_rule;
    case Op::Conv: return conv_rule;
    case Op::ConvTranspose: return conv_transpose_rule;
    case Op::MaxPool: return max_pool_rule;
    case Op::AvgPool: return avg_pool_rule;
    case Op::ConvWeightGrad: return conv_weight_gradient_rule;
    case Op::AvgPoolGrad: return avg_pool_gradient_rule;
    case Op::Softmax: return softmax_rule;
    case Op::LogSoftmax: return log_softmax_rule;
    case Op::LayerNorm: return layer_norm_rule;
    case Op::Normalize: return normalize_rule;
    case Op::Attention: return attention_rule;
    case Op::Recurrence: return recurrence_rule;
    default: return nullptr;
  }
}

}  // namespace kiln
