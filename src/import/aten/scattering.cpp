// Writes by index that combine what meets in one place.
#include <cmath>

#include "import/rules.h"

namespace kiln::aten {
namespace {

Value scatter_with(const std::string& reduction, Value x, Value indices, Value values, int64_t axis) {
  if (reduction == "sum" || reduction == "add" || reduction == "mean") return scatter(x, indices, values, axis, true);
  const std::string name = reduction == "amax" ? "max" : (reduction == "amin" ? "min" : "prod");
  return x.graph().add(Op::ScatterReduce, {x, indices, values}, {{"axis", int64_t{x.axis(axis)}}, {"reduction", name}});
}

// How many values each place gets. An axis along which the indices are only expanded keeps a size of one.
Value arrivals(Value x, Value indices, int axis) {
  Shape shape = x.shape();
  const bool is_expanded = indices.op() == Op::Broadcast && indices.operand(0).rank() == indices.rank();
  Value distinct = is_expanded ? indices.operand(0) : indices;
  Shape counted = indices.shape();
  for (int other = 0; other < x.rank(); ++other) {
    if (other != axis && distinct.size(other) == 1 && counted[other] == shape[other]) shape[other] = counted[other] = 1;
  }
  distinct = broadcast(distinct, counted);
  return scatter(full(x.graph(), {DType::Int64, shape}, 0), distinct, full_like(distinct, 1), axis, true);
}

// Without `include_self`, a place that gets any value starts from a value that changes nothing.
Value reduce_into(const AtenCall& call, Value x, Value indices, Value values) {
  const int64_t axis = call.integer("dim");
  const std::string reduction = call.text_or("reduce", "");
  const bool includes_self = call.flag_or("include_self", true);
  const Value counts = arrivals(x, indices, x.axis(axis));
  Value neutral = full_like(x, reduction == "prod" || reduction == "multiply" ? 1 : 0);
  if (reduction == "amax" || reduction == "amin") {
    neutral = is_floating(x.dtype()) ? full_like(x, reduction == "amax" ? -HUGE_VAL : HUGE_VAL)
                                     : scatter(x, indices, values, axis, false);
  }
  const bool is_neutral = uniform_value(x).has_value() && uniform_value(x) == uniform_value(neutral);
  Value result =
      scatter_with(reduction, includes_self || is_neutral ? x : where(counts > 0, neutral, x), indices, values, axis);
  if (!includes_self && is_floating(x.dtype()) && (reduction == "amax" || reduction == "amin")) {
    // PyTorch sets a share of the gradient aside for an old element that ties, though it is left out.
    const Value wins = cast(equal(values, gather(result, indices, axis)), x.dtype());
    const Value winners = scatter(full_like(x, 0), indices, wins, axis, true);
    result = binary(Op::Overwrite, result * where((counts > 0) & equal(x, result), winners / (winners + 1), 1), result);
  }
  if (reduction == "mean") {
    const Value divisor = cast(includes_self ? counts + 1 : maximum(counts, 1), x.dtype());
    result = is_floating(x.dtype()) ? result / divisor : floor_quotient(result, divisor);
  }
  return reshape(result, call.self().shape());
}

Results scatter_reduce(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  if (product(call.tensor("index").shape()) == 0)
    return ignoring(call, {"dim", "src", "value", "reduce", "include_self"});
  const Value indices = checked_indices(call, x);
  return reduce_into(call, x, indices, scattered_values(call, indices));
}

Results index_reduce(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const Value values = with_an_axis(call.tensor("source"));
  const Value indices = spread(checked_indices(call, x), x.axis(call.integer("dim")), x.rank());
  return reduce_into(call, x, broadcast(indices, values.shape()), values);
}

Results put_flat(const AtenCall& call) {
  const Value x = flatten(call.self());
  const Value indices = check_index(call.tensor("index"), x.size(0), true, "index");
  return reshape(put(x, indices, call.tensor("source"), 0, call.flag_or("accumulate", false)), call.self().shape());
}

// Padding goes to one spare bag. The other results serve PyTorch's backward pass.
template <bool kWrapsPadding>
Results embedding_bag(const AtenCall& call) {
  enum Mode : uint8_t { Sum, Mean, Max };
  Graph& graph = call.graph();
  const Value table = call.tensor("weight");
  const Value indices = check_index(flatten(call.tensor("indices")), table.size(0), false, "embedding index");
  const Dim bags = call.tensor("offsets").size(0) - flag(call.flag_or("include_last_offset", false));
  if (call.flag_or("include_last_offset", false)) {  // otherwise PyTorch's answer depends on the kernel that it picks
    require_true(equal(cast(slice(call.tensor("offsets"), 0, bags, 1), DType::Int64), indices.size(0)),
                 "With include_last_offset, the last offset must be the number of indices");
  }
  Value bag = run_numbers(call.tensor("offsets"), indices.size(0)) - 1;
  bag = where(bag < 0, bags, bag);
  if (const int64_t padding = call.integer_or("padding_idx", -1);
      padding >= 0 || (kWrapsPadding && call.has("padding_idx")))
    bag = where(equal(indices, padding < 0 ? table.size(0) + padding : padding), bags, bag);
  Value rows = widened(looked_up(call, table, indices));
  if (call.has("per_sample_weights"))
    rows = rows * unsqueeze(flatten(call.operand("per_sample_weights", rows.dtype())), 1);
  const Value empty = full(graph, {rows.dtype(), {bags + 1, table.size(1)}}, 0);
  const Value counts = unsqueeze(put(full(graph, {DType::Int64, {bags + 1}}, 0), bag, full_like(bag, 1), 0, true), 1);
  Value result = put(empty, bag, rows, 0, true);
  const int64_t mode = call.integer_or("mode", Sum);
  if (mode == Mean) result = result / cast(maximum(counts, 1), rows.dtype());
  if (mode == Max) {
    const Value start = where(counts > 0, -HUGE_VAL, empty);
    result = scatter_with("amax", start, broadcast(unsqueeze(bag, 1), rows.shape()), rows, 0);
  }
  return {cast(slice(result, 0, 0, bags), table.dtype()), Value(), Value(), Value()};
}

Results histogram(const AtenCall& call) {
  const Value x = detach(flatten(call.self()));
  const Dim bins = call.has("bins") ? call.dim("bins") : 100;
  Value low = call.operand_or("min", x.dtype(), 0);
  Value high = call.operand_or("max", x.dtype(), 0);
  if (call.real_or("min", 0) == call.real_or("max", 0) && x.size(0) != 0) {
    low = reduce(Op::Min, x, {0});
    high = reduce(Op::Max, x, {0});
  }
  const Value margin = cast(equal(low, high), x.dtype());
  low = low - margin;
  high = high + margin;
  const Value places = minimum(cast((x - low) * bins / (high - low), DType::Int64), bins - 1);
  const Value counts = full(x.graph(), {x.dtype(), {bins + 1}}, 0);
  return slice(put(counts, where((x >= low) & (x <= high), places, bins), full_like(x, 1), 0, true), 0, 0, bins);
}

constexpr ImportRule kScatteringRules[] = {
    in_float32("scatter_reduce.two scatter.reduce scatter.value_reduce", scatter_reduce),
    in_float32("index_reduce", index_reduce),
    {"put", put_flat},
    {"embedding_bag _embedding_bag _embedding_bag_forward_only", embedding_bag<false>},
    {"embedding_bag.padding_idx", embedding_bag<true>},
    {"histc", histogram},
};

}  // namespace

Rules scattering_rules() { return kScatteringRules; }

}  // namespace kiln::aten
