// Sorting, order statistics, running extremes and binary search.
#include "import/rules.h"

namespace kiln::aten {
namespace {

Results value_at(const AtenCall& call, Value x, Value positions, int64_t axis) {
  return {as_recorded(call, gather(x, positions, axis)), as_recorded(call, positions, 1)};
}

Results sort(const AtenCall& call) {
  call.ignore({"stable", "sorted"});  // it is always both
  const Value x = with_an_axis(call.self());
  const int64_t axis = call.integer_or("dim", -1);
  const bool descending = call.has("k") ? call.flag_or("largest", true) : call.flag_or("descending", false);
  Value order = along(Op::ArgSort, x, axis, {{"descending", flag(descending)}});
  if (call.has("k")) order = slice(order, axis, 0, call.dim("k"));
  if (call.result_count() == 1) return as_recorded(call, order);
  return value_at(call, x, order, axis);
}

Results kth_value(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const int64_t axis = call.integer_or("dim", -1);
  return value_at(call, x, slice(along(Op::ArgSort, x, axis), axis, call.dim("k") - 1, 1), axis);
}

// The lower of two middle values. Over a whole tensor, all that equal it share the gradient.
template <bool kSkipsNan>
Results median(const AtenCall& call) {
  const Value x = call.has("dim") ? with_an_axis(call.self()) : flatten(call.self());
  const int64_t axis = call.integer_or("dim", 0);
  const Value numbers = sum(cast(equal(x, x), DType::Int64), {axis});
  Value ranks = maximum(numbers - 1, 0) / 2;
  if (!kSkipsNan) ranks = where(numbers < x.size(axis), numbers, ranks);
  const Value positions = gather(along(Op::ArgSort, x, axis), ranks, axis);
  if (call.has("dim")) return value_at(call, x, positions, axis);
  const Value middle = gather(x, positions, 0);
  if (!is_floating(x.dtype())) return as_recorded(call, middle);
  const Value ties = equal(x, middle) | (not_equal(x, x) & not_equal(middle, middle));
  return as_recorded(call,
                     binary(Op::Overwrite, sum(where(ties, x, 0), {0}) / sum(cast(ties, x.dtype()), {0}), middle));
}

// The last place of the least of the most frequent values.
Results mode(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const int axis = x.axis(call.integer_or("dim", -1));
  const Value order = along(Op::ArgSort, x, axis);
  const Value sorted = gather(x, order, axis);
  const Value counting = iota(x.graph(), x.size(axis));
  const Value places = spread(counting, axis, x.rank());
  const Value starts = where(not_equal(sorted, take(sorted, maximum(counting - 1, 0), axis)), places, 0);
  const Value lengths = places - gather(starts, along(Op::CumArgMax, starts, axis), axis);
  return value_at(call, x, gather(order, along(Op::ArgMax, lengths, axis), axis), axis);
}

template <Op kOp>
Results running_extreme(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  return value_at(call, x, along(kOp, x, call.integer("dim")), call.integer("dim"));
}

Results running_log_sum(const AtenCall& call) {
  return as_recorded(call, along(Op::LogCumSumExp, with_an_axis(call.self()), call.integer("dim")));
}

Results search(const AtenCall& call) {
  call.ignore({"out_int32"});
  const std::string_view name = call.has("boundaries") ? "boundaries" : "sorted_sequence";
  const DType dtype = call.promoted({name, "self"});
  Value sorted = call.operand(name, dtype);
  if (call.has("sorter"))
    sorted = gather(sorted, check_index(call.tensor("sorter"), sorted.size(-1), false, "index"), -1);
  const Value wanted = sorted.rank() == 1 ? flatten(call.operand("self", dtype)) : call.operand("self", dtype);
  const bool right = call.text_or("side", call.flag_or("right", false) ? "right" : "left") == "right";
  return as_recorded(call, call.graph().add(Op::SearchSorted, {sorted, wanted}, {{"right", flag(right)}}));
}

constexpr ImportRule kSortRules[] = {
    {"sort sort.stable argsort argsort.stable topk", sort},
    {"kthvalue", kth_value},
    {"median median.dim", median<false>},
    {"nanmedian nanmedian.dim", median<true>},
    {"mode", mode},
    {"cummax", running_extreme<Op::CumArgMax>},
    {"cummin", running_extreme<Op::CumArgMin>},
    {"logcumsumexp", running_log_sum},
    {"searchsorted.Tensor searchsorted.Scalar bucketize.Tensor bucketize.Scalar", search},
};

}  // namespace

Rules sort_rules() { return kSortRules; }

}  // namespace kiln::aten
