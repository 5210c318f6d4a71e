// Operators whose result's size depends on the data. Each counts first, and is then ordinary indexing.
#include "import/rules.h"
#include "ir/control.h"

namespace kiln::aten {

Value count_true(Value mask) { return reshape(sum(cast(flatten(mask), DType::Int64), {0}), {}); }

Value positions_of_true(Value mask, const Dim& count, int64_t filler) {
  const Value positions = mask.graph().add(Op::TruePositions, {flatten(mask)}, {{"count", count}});
  return filler == 0 ? positions : where(iota(mask.graph(), count) < count_true(mask), positions, Dim(filler));
}

Value run_numbers(Value starts, const Dim& length) {
  const Value places = check_index(starts, length + 1, false, "offset");
  const Value marks = put(full(starts.graph(), {DType::Int64, {length + 1}}, 0), places, full_like(places, 1), 0, true);
  return slice(along(Op::CumSum, marks, 0), 0, 0, length);
}

namespace {

Value coordinates_of(Value positions, const Shape& shape) {
  if (shape.empty()) return full(positions.graph(), {DType::Int64, {positions.size(0), 0}}, 0);
  std::vector<Value> columns(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    const Dim size = max(shape[axis], 1);
    columns[axis] = unsqueeze(axis == 0 ? positions : binary(Op::Rem, positions, size), 1);
    positions = positions / size;
  }
  return concat(columns, 1);
}

Results nonzero(const AtenCall& call) {
  const Value mask = cast(call.self(), DType::Bool);
  const Value coordinates = coordinates_of(positions_of_true(mask, call.count_of(mask)), mask.shape());
  if (call.result_rank() == 2) return coordinates;
  std::vector<Value> columns;
  for (int axis = 0; axis < mask.rank(); ++axis) columns.push_back(flatten(slice(coordinates, 1, axis, 1)));
  return columns;
}

Results nonzero_static(const AtenCall& call) {
  const Value mask = cast(call.self(), DType::Bool);
  const Value positions = positions_of_true(mask, call.dim("size"), -1);
  return where(unsqueeze(positions < 0, 1), call.operand_or("fill_value", DType::Int64, -1),
               coordinates_of(positions, mask.shape()));
}

Results masked_select(const AtenCall& call) {
  const Shape shape = broadcast_shapes(call.self().shape(), call.tensor("mask").shape());
  const Value mask = broadcast(call.tensor("mask"), shape);
  return take(flatten(broadcast(call.self(), shape)), positions_of_true(mask, call.count_of(mask)), 0);
}

Results masked_scatter(const AtenCall& call) {
  const Shape shape = call.result_type().shape;
  const Value mask = flatten(broadcast(call.tensor("mask"), shape));
  const Value source = flatten(call.tensor("source"));
  require_true(count_true(mask) <= source.size(0), "masked_scatter has fewer values than its mask asks for");
  const Value ranks = minimum(where(mask, along(Op::CumSum, cast(mask, DType::Int64), 0), 0), source.size(0));
  return reshape(where(mask, take(pad(source, {1}, {0}, 0), ranks, 0), flatten(broadcast(call.self(), shape))), shape);
}

Value repeated_positions(const AtenCall& call, Value repeats) {
  repeats = cast(repeats, DType::Int64);
  require_true(repeats >= 0, "repeat_interleave is given a negative count");
  const Value total = sum(repeats, {0});
  const Dim size = call.has("output_size") ? call.dim("output_size") : measure(total, {"total"});
  if (call.has("output_size"))
    require_true(equal(total, size), "repeat_interleave's counts do not add up to output_size");
  return run_numbers(along(Op::CumSum, repeats, 0), size);
}

Results repeat_by_counts(const AtenCall& call) {
  const Value x = call.has("dim") ? call.self() : flatten(call.self());
  const int64_t axis = call.integer_or("dim", 0);
  return take(x, repeated_positions(call, broadcast(call.tensor("repeats"), {x.size(axis)})), axis);
}

Results bincount(const AtenCall& call) {
  const Value numbers = cast(call.self(), DType::Int64);
  const Value least = reshape(call.operand_or("minlength", DType::Int64, 0), {1});
  const Dim bins = measure(reduce(Op::Max, concat({numbers + 1, least}, 0), {0}), {"bins"});
  return put(full(call.graph(), {call.dtype(), {bins}}, 0), check_index(numbers, bins, false, "number to count"),
             broadcast(call.operand_or("weights", call.dtype(), 1), numbers.shape()), 0, true);
}

// Stable sorts by each column in turn, the last first, put the rows in dictionary order.
Value dictionary_order(Value rows) {
  Value order = iota(rows.graph(), rows.size(0));
  for (int64_t column = rows.size(1).constant(); column-- > 0;)
    order = take(order, along(Op::ArgSort, take(flatten(slice(rows, 1, column, 1)), order, 0), 0), 0);
  return order;
}

template <bool kSorts>
Results unique(const AtenCall& call) {
  call.ignore({"sorted"});
  const bool by_slices = call.has("dim");
  const Value x = by_slices ? call.self() : flatten(call.self());
  const int64_t axis = call.integer_or("dim", 0);
  const Dim size = x.size(axis);
  const Value moved = transpose(x, 0, axis);
  const Value rows = reshape(moved, {size, product(moved.shape().without_first(1))});
  const Value counting = iota(x.graph(), size);
  const Value order = kSorts ? dictionary_order(rows) : counting;
  const Value sorted = take(rows, order, 0);
  const Value changes = sum(cast(not_equal(sorted, take(sorted, maximum(counting - 1, 0), 0)), DType::Int64), {1});
  const Value is_first = (flatten(changes) > 0) | equal(counting, 0);
  const Dim count = call.count_of(is_first);
  const Value groups = along(Op::CumSum, cast(is_first, DType::Int64), 0) - 1;
  const Value inverse = put(counting, order, groups, 0, false);
  const Value counts = put(full(x.graph(), {DType::Int64, {count}}, 0), groups, full_like(groups, 1), 0, true);
  const Value nothing = full(x.graph(), {DType::Int64, {0}}, 0);
  std::vector results{take(x, take(order, positions_of_true(is_first, count), 0), axis),
                      call.flag_or("return_inverse", false) && !by_slices ? reshape(inverse, call.self().shape())
                                                                          : (by_slices ? inverse : nothing),
                      call.flag_or("return_counts", false) || by_slices ? counts : nothing};
  results.resize(call.result_count());
  return results;
}

Results non_max_suppression(const AtenCall& call) {
  const Value order = along(Op::ArgSort, call.tensor("scores"), 0, {{"descending", flag(true)}});
  const Value stays = call.graph().add(Op::NonMaxSuppression, {take(call.tensor("dets"), order, 0)},
                                       {{"threshold", call.real("iou_threshold")}});
  return take(order, positions_of_true(stays, call.count_of(stays)), 0);
}

constexpr ImportRule kSelectionRules[] = {
    {"nonzero argwhere nonzero_numpy where", nonzero},
    {"nonzero_static", nonzero_static},
    {"masked_select", masked_select},
    {"masked_scatter", masked_scatter},
    {"repeat_interleave.Tensor", [](const AtenCall& call) -> Results { return repeated_positions(call, call.self()); }},
    {"repeat_interleave.self_Tensor", repeat_by_counts},
    {"bincount", bincount},
    {"_unique _unique2 unique_dim", unique<true>},
    {"unique_consecutive unique_dim_consecutive", unique<false>},
    {"torchvision::nms", non_max_suppression},
};

}  // namespace

Rules selection_rules() { return kSelectionRules; }

}  // namespace kiln::aten
