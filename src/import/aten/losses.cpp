#include "import/rules.h"

namespace kiln::aten {
namespace {

enum class Reduction : uint8_t { None, Mean, Sum };

Reduction reduction_of(const AtenCall& call) { return static_cast<Reduction>(call.integer_or("reduction", 1)); }

Value total(Value x) { return reshape(sum(x, axis_range(0, x.rank())), {}); }

Value reduced(const AtenCall& call, Value losses) {
  if (reduction_of(call) == Reduction::None) return cast(losses, call.dtype());
  return cast(reduction_of(call) == Reduction::Sum ? total(losses) : total(losses) / product(losses.shape()),
              call.dtype());
}

Value weighted(const AtenCall& call, Value losses) {
  return call.has("weight") ? losses * call.tensor("weight") : losses;
}

Value difference(const AtenCall& call) {
  return call.operand("self", call.dtype()) - call.operand("target", call.dtype());
}

Value huber(Value error, double knee) {
  return where(abs(error) < knee, error * error * 0.5, (abs(error) - knee / 2) * knee);
}

Results smooth_l1(const AtenCall& call) {
  const double beta = call.real_or("beta", 1);
  return reduced(call, beta == 0 ? abs(difference(call)) : huber(difference(call), beta) / beta);
}

int class_axis(Value scores) { return scores.rank() == 1 ? 0 : 1; }

Value class_weighted(const AtenCall& call, Value x) {
  return call.has("weight") ? x * spread(call.tensor("weight"), class_axis(x), x.rank()) : x;
}

// An ignored label counts for nothing, in the mean's divisor too.
Value label_loss(const AtenCall& call, Value log_probabilities, double smoothing) {
  const int axis = class_axis(log_probabilities);
  const Dim classes = log_probabilities.size(axis);
  Shape shape = log_probabilities.shape();
  shape[axis] = 1;
  const Value target = reshape(cast(call.tensor("target"), DType::Int64), shape);
  const Value counted = not_equal(target, Dim(call.integer_or("ignore_index", -100)));
  const Value labels = check_index(where(counted, target, 0), classes, false, "class label");
  Value weights = full(call.graph(), {log_probabilities.dtype(), shape}, 1);
  if (call.has("weight")) weights = take(call.tensor("weight"), labels, 0);
  Value losses = -gather(log_probabilities, labels, axis) * weights;
  if (smoothing > 0) {
    losses = losses * (1 - smoothing) - sum(class_weighted(call, log_probabilities), {axis}) * smoothing / classes;
  }
  losses = where(counted, losses, 0);
  if (reduction_of(call) == Reduction::Mean) return total(losses) / total(where(counted, weights, 0));
  return reduced(call, squeeze(losses, {axis}));
}

Results cross_entropy(const AtenCall& call) {
  const int axis = class_axis(call.self());
  const Value log_probabilities = along(Op::LogSoftmax, call.self(), axis);
  const double smoothing = call.real_or("label_smoothing", 0);
  if (!is_floating(call.tensor("target").dtype())) return label_loss(call, log_probabilities, smoothing);
  call.ignore({"ignore_index"});
  Value target = call.operand("target", call.dtype());
  if (smoothing > 0)
    target = target * (1 - smoothing) + scalar(call.graph(), call.dtype(), smoothing) / target.size(axis);
  return reduced(call,
                 -squeeze(sum(class_weighted(call, cast(log_probabilities, call.dtype()) * target), {axis}), {axis}));
}

// PyTorch bounds the logarithms and the gradient's divisor separately, so the gradient is stated, not derived.
Results binary_cross_entropy(const AtenCall& call) {
  const Value x = call.self();
  const Value target = call.tensor("target");
  const Value zero = refuse_where(~((x >= 0) & (x <= 1)), "binary_cross_entropy needs probabilities from 0 to 1");
  const Value log_hit = maximum(log(x), -100);
  const Value log_miss = maximum(unary(Op::Log1p, -x), -100);
  const Value losses = (target - 1) * log_miss - target * log_hit + cast(zero, x.dtype());
  const Value slopes = x * detach((x - target) / maximum((1 - x) * x, 1e-12)) + target * detach(log_miss - log_hit);
  return reduced(call, weighted(call, binary(Op::Overwrite, slopes, losses)));
}

Results binary_cross_entropy_with_logits(const AtenCall& call) {
  const Value x = call.operand("self", call.dtype());
  const Value target = call.operand("target", call.dtype());
  Value log_hit = log_sigmoid(x);
  if (call.has("pos_weight")) log_hit = log_hit * ((call.tensor("pos_weight") - 1) * target + 1);
  return reduced(call, weighted(call, (1 - target) * x - log_hit));
}

Results divergence(const AtenCall& call) {
  const Value target = call.tensor("target");
  if (call.flag_or("log_target", false)) return reduced(call, exp(target) * (target - call.self()));
  return reduced(call, target * log(where(equal(target, 0), 1, target)) - target * call.self());
}

constexpr ImportRule kLossRules[] = {
    in_float32("cross_entropy_loss", cross_entropy),
    in_float32("nll_loss nll_loss_nd nll_loss2d",
               [](const AtenCall& call) -> Results { return label_loss(call, call.self(), 0); }),
    in_float32("mse_loss",
               [](const AtenCall& call) -> Results { return reduced(call, difference(call) * difference(call)); }),
    in_float32("l1_loss", [](const AtenCall& call) -> Results { return reduced(call, abs(difference(call))); }),
    in_float32("smooth_l1_loss", smooth_l1),
    in_float32("huber_loss",
               [](const AtenCall& call) -> Results {
                 return reduced(call, huber(difference(call), call.real_or("delta", 1)));
               }),
    in_float32("binary_cross_entropy", binary_cross_entropy),
    in_float32("binary_cross_entropy_with_logits", binary_cross_entropy_with_logits),
    in_float32("kl_div", divergence),
};

}  // namespace

Rules loss_rules() { return kLossRules; }

}  // namespace kiln::aten
