// Connectionist temporal classification, by the forward recursion over log-probabilities.
#include "import/rules.h"

#include <cmath>

namespace kiln::aten {
namespace {

// Stands for log(0). A true infinity would put NaN in the gradient of every state that no path reaches.
constexpr double kImpossible = -1e30;

Value log_sum(std::initializer_list<Value> terms) {
  Value top = *terms.begin();
  for (Value term : terms) top = maximum(top, term);
  top = detach(top);
  Value total = full_like(top, 0);
  for (Value term : terms) total = total + exp(term - top);
  return log(total) + top;
}

Value shifted(Value rows, int64_t by, double filler) {
  return slice(pad(rows, {0, by}, {0, 0}, filler), 1, 0, rows.size(1));
}

// As a column, from a tensor or a list.
Value lengths_of(const AtenCall& call, std::string_view name, const Dim& batch) {
  std::vector<Value> parts;
  if (call.is_tensor(name)) {
    parts.push_back(flatten(cast(call.tensor(name), DType::Int64)));
  } else {
    for (const Dim& length : call.dims(name)) parts.push_back(flatten(scalar(call.graph(), DType::Int64, length)));
  }
  return reshape(concat(parts, 0), {batch, 1});
}

// A row of labels for each sample, with blanks beyond its length. Of joined targets, no more labels are taken than
// there are steps, since no path could spell them.
Value padded_labels(const AtenCall& call, Value lengths, const Dim& steps, const Dim& blank) {
  Value targets = cast(call.tensor("targets"), DType::Int64);
  const bool is_joined = targets.rank() == 1;
  const Dim width = is_joined ? min(targets.size(0), steps + 1) : targets.size(1);
  const Value places = unsqueeze(iota(call.graph(), width), 0);
  require_true((lengths >= 0) & ((is_joined ? sum(lengths, {0}) : lengths) <= targets.size(-1)),
               "ctc_loss is given target lengths that do not fit its targets");
  if (is_joined) {
    const Value wanted = along(Op::CumSum, lengths, 0) - lengths + places;
    targets = take(targets, maximum(minimum(wanted, targets.size(0) - 1), 0), 0);
  }
  return where(places < lengths, targets, blank);
}

// Is given the paths' scores, each step's scores for the states, whether it counts, and which states may skip a blank.
std::vector<Value> advance(Value round, std::span<const Value> given) {
  const Value paths = given[0];
  const Value skipping = where(given[3], shifted(paths, 2, kImpossible), kImpossible);
  const Value next = log_sum({paths, shifted(paths, 1, kImpossible), skipping}) + slice_for_round(given[1], round);
  return {where(slice_for_round(given[2], round), maximum(next, kImpossible), paths)};
}

Results ctc_loss(const AtenCall& call) {
  const Value given = call.self().rank() == 2 ? unsqueeze(call.self(), 1) : call.self();
  const Dim steps = given.size(0);
  const Dim batch = given.size(1);
  const Dim blank = call.integer_or("blank", 0);
  const Value input_lengths = lengths_of(call, "input_lengths", batch);
  const Value lengths = lengths_of(call, "target_lengths", batch);
  require_true((input_lengths >= 0) & (input_lengths <= steps), "ctc_loss is given input lengths that do not fit");
  const Value counts = spread(iota(call.graph(), steps), 0, 3) < unsqueeze(input_lengths, 0);
  const Value scores = where(counts, given, kImpossible);

  // The states are the labels, with a blank before, between and after them.
  const Value labels = unsqueeze(padded_labels(call, lengths, steps, blank), 2);
  const Dim count = labels.size(1) * 2 + 1;
  const Value pairs = reshape(pad(labels, {0, 0, 1}, {0, 0, 0}, blank), {batch, count - 1});
  const Value states = check_index(pad(pairs, {0, 0}, {0, 1}, blank), given.size(2), false, "target label");
  const Value emitted = maximum(gather(scores, broadcast(states, {steps, batch, count}), 2), kImpossible);
  const Value start = where(equal(iota(call.graph(), count), 0), scalar(call.graph(), given.dtype(), 0.0), kImpossible);
  const Value paths = repeat_or_unroll(
      steps, {broadcast(start, {batch, count}), emitted, counts, not_equal(states, shifted(states, 2, -1))}, 1,
      advance)[0];
  const Value last = maximum(minimum(lengths * 2, count - 1), 0);
  const Value likelihood = log_sum({gather(paths, last, 1), gather(shifted(paths, 1, kImpossible), last, 1)});

  // PyTorch's gradient has the probabilities added to it, which a log_softmax takes out again.
  const Value probabilities = reshape(sum(exp(scores), {0, 2}), {batch, 1});
  const Value losses = where(likelihood < kImpossible / 2, call.flag_or("zero_infinity", false) ? 0 : HUGE_VAL,
                             binary(Op::Overwrite, probabilities - likelihood, -likelihood));
  switch (call.integer_or("reduction", 1)) {
    case 0: return as_recorded(call, losses);
    case 1: return as_recorded(call, mean(losses / cast(maximum(lengths, 1), losses.dtype()), {0}));
    default: return as_recorded(call, sum(losses, {0}));
  }
}

constexpr ImportRule kCtcRules[] = {in_float32("ctc_loss.Tensor ctc_loss.IntList", ctc_loss)};

}  // namespace

Rules ctc_rules() { return kCtcRules; }

}  // namespace kiln::aten
